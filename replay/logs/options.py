"""The options for reading a log. Each is declared once, as a keyword of `read_log` with its command-line flag."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Annotated, Any, TypedDict, get_type_hints

from simulator.errors import InputError, suggest_choice

type Names = str | Iterable[str] | None
type Time = str | datetime | None


@dataclass(frozen=True)
class Flag:
    metavar: str
    help: str
    name: str | None = None  # if it differs from the keyword
    repeatable: bool = False
    choices: tuple[str, ...] = ()  # empty if any value is allowed
    pair_syntax: str | None = None  # for a mapping, the form of one entry


_role_flag = partial(Flag, "ROLE=NAME", repeatable=True, pair_syntax="ROLE=NAME")


class LogOptions(TypedDict, total=False):
    """None is equivalent to omitting the option."""

    clicks: Annotated[Any, Flag("PATH", "Click files, if clicks are logged separately. Repeats.", repeatable=True)]
    format: Annotated[
        str | None, Flag("NAME", "ipinyou, kuairand, avazu, taobao, talkingdata or obd; detected by default.")
    ]
    columns: Annotated[
        Mapping[str, str] | None,
        _role_flag(
            "The column for a role: timestamp, impression_id, user_id, clicked, click_time, delay, ad_type, dwell, "
            "value or event. An id or a time may combine columns, as in request_id+slot. Repeats.",
            name="column",
        ),
    ]
    click_columns: Annotated[
        Mapping[str, str] | None,
        _role_flag("The same for --clicks: impression_id, timestamp, dwell or value.", name="click_column"),
    ]
    events: Annotated[
        Mapping[str, Names] | None,
        Flag("impression=A,click=B", "The names in the event column; others are skipped.", pair_syntax="KIND=NAME"),
    ]
    no_user: Annotated[Names | int, Flag("VALUE", "A user id to treat as anonymous. Repeats.", repeatable=True)]
    where: Annotated[
        Mapping[str, Names] | None,
        Flag("COLUMN=A,B", "Filter the impressions by value. Repeats.", repeatable=True, pair_syntax="COLUMN=A,B"),
    ]
    since: Annotated[Time, Flag("TIME", "Read only the impressions from this time on, such as 2025-03-04.")]
    until: Annotated[Time, Flag("TIME", "Read only the impressions before this time.")]
    span: Annotated[
        str | None,
        Flag("WHICH", "covered (default) drops spans with missing clicks; all keeps them.", choices=("covered", "all")),
    ]
    sql: Annotated[
        str | os.PathLike[str] | None,
        Flag("QUERY", "A DuckDB query, or a .sql file, over the table log. Its rows become the log."),
    ]
    sampled_by: Annotated[
        str | None, Flag("user", "Confirms that a sample holds every impression of its users.", choices=("user",))
    ]
    encoding: Annotated[str | None, Flag("NAME", "The text's encoding where it isn't UTF-8, such as cp1252.")]
    time_format: Annotated[str | None, Flag("FORMAT", "Where dates are ambiguous, such as '%d/%m/%Y %H:%M'.")]
    features: Annotated[Names, Flag("A,B", "The feature columns; by default, all that have no role.")]
    numeric: Annotated[Names, Flag("A,B", "Features that are numeric, not categorical.")]
    categorical: Annotated[Names, Flag("A,B", "Features that are categorical, although they look numeric.")]
    lists: Annotated[Names, Flag("A,B", "Features whose text holds several values, such as 3,7 or a|b.")]
    decimal: Annotated[
        str | None, Flag("MARK", "The decimal mark, . or , where 1,234 is ambiguous.", choices=(".", ","))
    ]
    click_delay: Annotated[str | None, Flag("DELAY", "Assumed delays: a duration, or lognormal:median=25s,sigma=2.")]
    click_offset: Annotated[
        str | None, Flag("DURATION", "Added to every click time, if clicks use another clock: 5h or -1h.")
    ]


FLAGS: dict[str, Flag] = {
    keyword: hint.__metadata__[0] for keyword, hint in get_type_hints(LogOptions, include_extras=True).items()
}


def get_flag_name(keyword: str) -> str:
    return "--" + (FLAGS[keyword].name or keyword).replace("_", "-")


def validate_options(options: LogOptions) -> None:
    """Raise `TypeError` for an unknown keyword, and `InputError` for a value that is not among its flag's choices."""
    for keyword, value in options.items():
        if keyword not in FLAGS:
            raise TypeError(
                f"read_log() got an unexpected keyword argument {keyword!r}. {suggest_choice(keyword, FLAGS)}"
            )
        if value is not None and FLAGS[keyword].choices:
            validate_choice(get_flag_name(keyword), value, FLAGS[keyword].choices)


def validate_choice(flag_name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{flag_name} takes {' or '.join(map(repr, choices))}, not {value!r}.")
