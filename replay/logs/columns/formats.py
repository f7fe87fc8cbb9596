"""Column roles, and the declarations of the supported public log formats."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache

from simulator.errors import InputError, suggest_choice

# Each role, with its common alternative column names.
ROLES: dict[str, tuple[str, ...]] = {
    "timestamp": (
        *("time", "ts", "datetime", "date_time", "event_time", "event_ts", "event_timestamp"),
        *("impression_time", "impression_ts", "impression_timestamp", "imp_time"),
        *("time_ms", "time_us", "ts_ms", "timestamp_ms", "timestamp_us"),
    ),
    "impression_id": ("imp_id", "request_id", "req_id", "bid_id"),
    "user_id": ("user", "uid"),
    "clicked": ("click", "is_click", "is_clicked", "clk", "label"),
    "click_time": ("click_ts", "click_timestamp", "clicked_at", "click_time_ms"),
    "delay": ("click_delay", "click_delay_s", "click_delay_ms", "time_to_click", "seconds_to_click"),
    "ad_type": (),
    "dwell": ("dwell_time", "dwell_s", "dwell_seconds", "dwell_ms", "dwell_time_ms"),
    "value": (),
    "event": ("event_type", "event_name"),
}
DATE_COLUMNS = ("date", "day", "dt", "event_date", "impression_date")  # combined with a time-of-day column
EVENT_CODES = {"impression": 0, "imp": 0, "ad_impression": 0, "click": 1, "clk": 1, "ad_click": 1}
_OUTCOME_RE = re.compile(
    r"(is|has|was|did|total|num|n)?_?(post_?(click|view)_?\w*|conversions?|converted|conv|purchased?|installed|"
    r"attributed|(conversion|purchase|order|install|attributed)_?(value|amount|revenue|time|timestamp|ts|at|id)|"
    r"converted_at|revenue|bounced?|time_on_(site|page)|click_?(id|x|y|cost|price)|non_?clk|"
    r"viewable|in_?view|view_?time|time_in_view|hovered|video_(completed?|completions?|(first|third)_quartile|midpoint))"
)


@lru_cache(2**12, typed=True)
def normalize_name(name: object) -> str:
    """Normalize the case and whitespace of a column name: `User ID` becomes `user_id`."""
    return re.sub(r"\s+", "_", str(name).replace("\ufeff", "").strip().lower())


def strip_separators(name: str) -> str:
    """Return the key by which a name is matched to a role, so that `userid` and `user-id` match `user_id`."""
    return name.replace("-", "").replace("_", "")


@dataclass(frozen=True)
class LogFormat:
    """Column names may be glob patterns. A role or feature that is missing from a file is skipped."""

    name: str
    signature_columns: tuple[str, ...] = ()  # the format is detected if all are present
    roles: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the first column present gets the role
    id_columns: tuple[str, ...] = ()  # columns that together identify an impression
    features: tuple[str, ...] | None = None  # None: every column with no role
    numeric: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    time_format: str | None = None  # applies if timestamps are all digits
    event_codes: Mapping[str, int] = field(default_factory=lambda: EVENT_CODES)
    click_count_columns: tuple[str, ...] = ()  # label columns that hold a click count
    outcome_columns: tuple[str, ...] = ()  # known only after the impression, or leak the label
    unknown_user: str | None = None
    header: tuple[str, ...] = ()  # column names for files without a header row
    first_line_pattern: str | None = None  # detects a file without a header row
    ignored_files: tuple[str, ...] = ()  # in the log's directory, but with neither impressions nor clicks

    def is_outcome(self, name: str) -> bool:
        """Return whether `name` denotes a column that is known only after the impression."""
        return bool(_OUTCOME_RE.fullmatch(name)) or any(fnmatchcase(name, glob) for glob in self.outcome_columns)


NATIVE = LogFormat("native")
FORMATS = (
    LogFormat(
        "ipinyou",
        signature_columns=("bidid", "logtype", "ipinyouid"),
        roles={
            "timestamp": ("timestamp",),
            "impression_id": ("bidid",),
            "user_id": ("ipinyouid",),
            "clicked": ("click", "related_clicks"),
            "ad_type": ("advertiser", "keypage"),
            "event": ("logtype",),
        },
        features=(
            *("useragent", "ip", "region", "city", "adexchange", "domain", "slot*"),
            *("creative", "advertiser", "usertag"),
        ),
        numeric=("slotprice",),
        lists=("usertag",),
        time_format="%Y%m%d%H%M%S%f",
        event_codes={"1": 0, "2": 1},
        click_count_columns=("related_clicks",),
        outcome_columns=("usertag", "payprice", "has_conversion"),
        header=(
            *("bidid", "timestamp", "logtype", "ipinyouid", "useragent", "ip", "region", "city", "adexchange"),
            *("domain", "url", "urlid", "slotid", "slotwidth", "slotheight", "slotvisibility", "slotformat"),
            *("slotprice", "creative", "bidprice", "payprice", "keypage", "advertiser", "usertag"),
            *("related_clicks", "has_conversion"),
        ),
        first_line_pattern=r"\w+\t\d{17}\t[123](\t[^\t]*){19}((\t[^\t]*){2}){0,2}",
        ignored_files=("conv.20*", "bid.20*"),
    ),
    LogFormat(
        "kuairand",
        signature_columns=("user_id", "video_id", "time_ms", "is_click"),
        roles={
            "timestamp": ("time_ms",),
            "user_id": ("user_id",),
            "clicked": ("is_click",),
            "ad_type": ("tag",),
            "dwell": ("play_time_ms",),
        },
        id_columns=("user_id", "video_id", "time_ms"),
        features=("video_id", "tab", "duration_ms", "author_id", "tag"),
        numeric=("duration_ms",),
        lists=("tag",),
        outcome_columns=(
            *("is_like", "is_follow", "is_comment", "is_forward", "is_hate", "long_view", "*_stay_time"),
            *("is_profile_enter", "watch_ratio", "finish"),
        ),
    ),
    LogFormat(
        "avazu",
        signature_columns=("hour", "click", "banner_pos", "device_id"),
        roles={"timestamp": ("hour",), "impression_id": ("id",), "user_id": ("device_id",), "clicked": ("click",)},
        features=("c1", "banner_pos", "site_*", "app_*", "device_*", "c1[4-9]", "c2[01]"),
        time_format="%y%m%d%H",
        unknown_user="a99f214a",
    ),
    LogFormat(
        "taobao",
        signature_columns=("time_stamp", "adgroup_id", "pid", "clk"),
        roles={
            "timestamp": ("time_stamp",),
            "user_id": ("user", "userid", "user_id"),
            "clicked": ("clk",),
            "ad_type": ("cate_id",),
        },
        features=(
            *("adgroup_id", "pid", "cate_id", "campaign_id", "customer", "brand", "price", "cms_*"),
            *("final_gender_code", "age_level", "pvalue_level", "shopping_level", "occupation", "new_user_class_level"),
        ),
        numeric=("price",),
    ),
    LogFormat(
        "talkingdata",
        signature_columns=("ip", "app", "channel", "click_time", "attributed_time"),
        roles={
            "timestamp": ("click_time",),
            "user_id": ("ip",),
            "clicked": ("is_attributed",),
            "click_time": ("attributed_time",),
            "ad_type": ("app",),
        },
        features=("app", "device", "os", "channel"),
    ),
    LogFormat(
        "obd",
        signature_columns=("item_id", "position", "click", "propensity_score"),
        roles={"timestamp": ("timestamp",), "clicked": ("click",)},
        features=("item_id", "position", "user_feature_*", "user-item_affinity_*"),
        numeric=("user-item_affinity_*",),
    ),
)


def get_format(name: str) -> LogFormat:
    formats = {format.name: format for format in (*FORMATS, NATIVE)}
    if normalize_name(name) not in formats:
        raise InputError(f"--format {name!r} is not a known format. {suggest_choice(name, formats)}")
    return formats[normalize_name(name)]


def detect_format(columns: Collection[str]) -> LogFormat:
    return next((format for format in FORMATS if all(name in columns for name in format.signature_columns)), NATIVE)
