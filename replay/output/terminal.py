"""Prints a page to a terminal. No text is interpreted as markup or as a control sequence."""

from rich import table as rich_table
from rich.console import Console
from rich.text import Text

from replay.formats import escape_controls
from replay.output.page import Page, PageNote, Table, TermExplainer

_COLUMN_GAP = 2
_MIN_LABEL_WIDTH = 10
_MAX_TOPIC_WIDTH = 13
_STATUS_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_GLOSSARY_TERMS = ("NE", "calibration", "coverage", "window")  # the report defines all terms


def print_page(page: Page, console: Console) -> None:
    _print_paragraph(console, page.answer.sentence, "bold")
    if conclusion := page.answer.conclusion:
        _print_paragraph(console, str(conclusion), _STATUS_STYLES[conclusion.status])
    sections = [section for section in page.sections if section.in_terminal]
    for table in (table for section in sections for table in section.tables if table):
        console.print()
        print_table(console, table)
    texts = [page.answer.sentence, *(text for section in sections for text in section.iter_texts())]
    terms = TermExplainer(page, _GLOSSARY_TERMS).pop_definitions(texts)
    notes = [note for section in sections for note in section.notes]
    notes += [term for term in terms if not any(term.text in text for text in texts)]
    if notes:
        console.print()
        _print_notes(console, notes)


def _print_paragraph(console: Console, text: str, style: str = "", topic: str = "") -> None:
    """Print `text` wrapped, without trailing spaces, and with a hanging indent as wide as `topic`."""
    prefix = Text.assemble((escape_controls(topic), "bold"))
    width = max(console.width - len(prefix), 1)
    for line in Text(escape_controls(text), style).wrap(console, width, overflow="fold"):
        line.rstrip()
        console.print(prefix + line)
        prefix = Text(" " * len(prefix))


def print_table(console: Console, table: Table) -> None:
    if table.title:
        _print_paragraph(console, table.title, "bold")
    rows = [[Text(escape_controls(cell)) for cell in row] for row in (table.headers, *table.rows)]
    columns = list(map(list, zip(*rows, strict=True)))
    _print_columns(console, columns[: table.label_count], columns[table.label_count :])
    for footnote in table.footnotes:
        _print_paragraph(console, footnote, "dim")


def _print_columns(console: Console, labels: list[list[Text]], numbers: list[list[Text]]) -> None:
    """If the table is too wide, wrap its headers, then its labels, and then split it. A number is never wrapped."""
    widths = list(map(_measure_width, numbers))
    if sum(_measure_width(column) + _COLUMN_GAP for column in labels + numbers) - _COLUMN_GAP > console.width:
        widths = [max([_measure_width(cells), *map(len, header.plain.split())]) for header, *cells in numbers]
    available_width = console.width - sum(widths) - _COLUMN_GAP * len(numbers)
    label_width = sum(min(_measure_width(column), _MIN_LABEL_WIDTH) + _COLUMN_GAP for column in labels) - _COLUMN_GAP
    if available_width < label_width and len(numbers) > 1:
        half = (len(numbers) + 1) // 2
        _print_columns(console, labels, numbers[:half])
        console.print()
        _print_columns(console, labels, numbers[half:])
        return
    grid = rich_table.Table(box=None, padding=(0, 1), pad_edge=False, header_style="bold")
    for column in labels:
        grid.add_column(column[0], overflow="fold")
    for column, width in zip(numbers, widths, strict=True):
        grid.add_column(column[0], justify="right", width=width, overflow="fold")
    for row in list(zip(*labels, *numbers, strict=True))[1:]:
        grid.add_row(*row)
    for segments in console.render_lines(grid, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line)


def _measure_width(cells: list[Text]) -> int:
    return max((cell.cell_len for cell in cells), default=0)


def _print_notes(console: Console, notes: list[PageNote]) -> None:
    """Print a long topic as part of its text, so that it does not narrow every other note."""
    width = max((len(note.topic) for note in notes if len(note.topic) <= _MAX_TOPIC_WIDTH), default=0) + _COLUMN_GAP
    for note in notes:
        if len(note.topic) <= _MAX_TOPIC_WIDTH:
            _print_paragraph(console, note.text, topic=note.topic.ljust(width))
        else:
            _print_paragraph(console, f"{note.topic}: {note.text}", topic=" " * width)
