"""The data model of a result's page, which the terminal, the report and a notebook each render.

Every string is plain text, never markup.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

lazy from replay.results.decision import Decision

# The Okabe-Ito palette: distinguishable under every common colour blindness, on white and on black.
BLUE, ORANGE, GREEN, SKY, RED, PURPLE = "#1f83c4", "#e69f00", "#009e73", "#56b4e9", "#d55e00", "#cc79a7"
GREY = "#7b8594"
TEXT_COLOUR = "currentColor"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, SKY, RED, GREY)
_STATUS_LABELS = {"pass": "Worth a live test", "fail": "Not worth a live test", "inconclusive": "This log can't tell"}

type Coordinate = float | str  # a number, an ISO 8601 time or a label, according to `Axis.unit`


@dataclass(frozen=True)
class Axis:
    """`share` and `change` are fractions, `seconds` has a log scale, and labels keep the points' order."""

    title: str = ""
    unit: Literal["number", "share", "change", "time", "seconds", "label"] = "number"
    zero: bool = False  # whether the axis must include zero


@dataclass(frozen=True)
class Point:
    """`low` and `high` lie along y, or along x if y holds labels. A `y` of None breaks the line."""

    x: Coordinate | None
    y: Coordinate | None
    low: float | None = None
    high: float | None = None
    series: str = ""
    tooltip: Mapping[str, str] = field(default_factory=dict)  # shown under `series`
    ring: str = ""  # the legend label of a ring around the point, such as "chosen"


@dataclass(frozen=True)
class Mark:
    """A line across the chart at `start`, or a band from `start` to `end`. The legend lists each label once."""

    axis: Literal["x", "y"]
    start: Coordinate
    end: Coordinate | None = None
    label: str = ""
    colour: str = TEXT_COLOUR


@dataclass(frozen=True)
class Chart:
    """With labels on y, a chart has a row for each label. A chart with no points is omitted."""

    title: str
    caption: str
    x: Axis
    y: Axis
    points: Sequence[Point]
    style: Literal["lines", "dots", "bars"] = "lines"
    marks: Sequence[Mark] = ()
    colours: Mapping[str, str] = field(default_factory=dict)  # by series; the default is the next one in PALETTE
    wide: bool = False


@dataclass(frozen=True)
class Table:
    """The first `label_count` columns are text, and the rest are numbers."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    footnotes: Sequence[str] = ()
    label_count: int = 1
    title: str = ""

    @classmethod
    def from_columns(cls, columns: Mapping[str, Sequence[str]], footnotes: Sequence[str] = ()) -> Self:
        return cls(list(columns), list(zip(*columns.values(), strict=True)), footnotes)

    def truncate(self, max_rows: int) -> Self:
        footnotes = list(self.footnotes[:max_rows])
        if len(self.rows) > max_rows:
            footnotes.append(f"The first {max_rows} of {len(self.rows):,} rows; result.json holds them all.")
        return replace(self, rows=self.rows[:max_rows], footnotes=footnotes)


@dataclass(frozen=True)
class PageNote:
    topic: str
    text: str


@dataclass(frozen=True)
class KeyFigure:
    value: str
    label: str
    detail: str = ""


@dataclass
class Conclusion:
    """The recommended action and its reason. `status` selects the colour and the default `label`."""

    status: Literal["pass", "fail", "inconclusive"]
    reason: str
    label: str = ""

    def __post_init__(self) -> None:
        self.label = self.label or _STATUS_LABELS[self.status]

    def __str__(self) -> str:
        return f"{self.label}. {self.reason}".strip()

    @classmethod
    def from_decision(cls, decision: Decision, reason: str, label: str = "") -> Self:
        """Qualify the pass of a policy that may earn less than its baseline: a replay cannot value fewer ads."""
        if decision.status == "pass" and decision.trades_revenue:
            label = f"{_STATUS_LABELS['pass']}, if you want fewer ads"
        return cls(decision.status, reason, label)


@dataclass(frozen=True)
class Answer:
    """The summary at the top of a page. The terminal omits `key_figures`, so `sentence` must contain them too."""

    sentence: str
    conclusion: Conclusion | None = None
    key_figures: Sequence[KeyFigure] = ()

    def __str__(self) -> str:
        return f"{self.sentence} {self.conclusion or ''}".strip()


@dataclass(frozen=True)
class Section:
    """The terminal prints only `tables` and `notes`. An empty section is omitted everywhere."""

    title: str
    lead: str = ""
    charts: Iterable[Chart] = ()  # the terminal never runs a generator; a page with one can be rendered only once
    tables: Sequence[Table | None] = ()
    notes: Sequence[PageNote] = ()
    in_terminal: bool = True

    def iter_texts(self) -> Iterator[str]:
        """Yield the text of the tables and notes, without the numeric cells."""
        for table in filter(None, self.tables):
            yield from (table.title, *table.headers, *table.footnotes)
            yield from (cell for row in table.rows for cell in row[: table.label_count])
        yield from (note.text for note in self.notes)


@dataclass(frozen=True)
class Page:
    subcommand: str  # such as "sweep"
    subject: str
    answer: Answer
    sections: Sequence[Section]
    command: str = ""  # reproduces a result that was not made on the command line
    terms: Mapping[str, str] = field(default_factory=dict)  # definitions in addition to GLOSSARY


GLOSSARY = {
    "CTR": "Click-through rate: clicks for each ad shown.",
    "NE": "Normalised entropy: the model's error, where 1 is a blind guess.",
    "AUC": "How well the model ranks ads. 0.5 is chance, and 1 is perfect.",
    "log loss": "The error of the model's predicted probabilities. Lower is better.",
    "RIG": "Relative information gain: 1 minus NE.",
    "calibration": "Predicted clicks divided by real clicks. 1 is right.",
    "coverage": "The share of clicks that arrive within the window.",
    "window": "How long training waits for a click before it assumes none.",
    "plain replay": "The change without the correction for fatigue, as if users never tired of ads.",
    "warm-up": "The start of the log, which trains the models and is not scored.",
    "guard": "The check that stops training when the stream of clicks looks broken.",
    "joiner": "The system that matches clicks to impressions, to label them for training.",
    "pacer": "The controller that moves a threshold, to show a set share of the ads.",
}


class TermExplainer:
    """Defines each term of a page once, at its first use."""

    def __init__(self, page: Page, glossary_terms: Iterable[str] = GLOSSARY) -> None:
        self._pending = {term: GLOSSARY[term] for term in glossary_terms} | dict(page.terms)

    def pop_definitions(self, texts: Iterable[str]) -> list[PageNote]:
        """Return the definitions of the terms in `texts` that no earlier call has returned."""
        text, definitions = "\n".join(texts), []
        for term in list(self._pending):
            if re.search(rf"(?<![\w-]){re.escape(term)}(?![\w-])", text, re.IGNORECASE):
                definitions.append(PageNote(term, self._pending.pop(term)))
                text += f"\n{definitions[-1].text}"  # a definition may use a later term
        return definitions
