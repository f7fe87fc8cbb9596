"""The simulator's view of a log."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from replay.logs.columns.formats import normalize_name
from replay.logs.summary import LogSummary
from simulator.delays import ClickDelay
from simulator.errors import InputError
from simulator.events import Batch, Schema
from simulator.models import inputs
from simulator.serving import delivery
from simulator.specs import ArmSpec
lazy from replay.logs import Log

_CELLS_PER_BATCH = 1_200_000


@dataclass(frozen=True)
class ReplaySource:
    """A log's metadata and rows. Each call of `batches` iterates from the first row."""

    summary: LogSummary
    schema: Schema
    start_us: int
    end_us: int
    assumed_delay: ClickDelay | None
    batches: Callable[[], Iterable[Batch]]
    is_portable: bool = False  # whether another process on this machine can call `batches`

    @classmethod
    def from_log(cls, log: Log, specs: Iterable[ArmSpec] = ()) -> ReplaySource:
        """Create a source with every column that `specs` read."""
        log = _add_required_columns(log, specs)
        batch_rows = min(max(_CELLS_PER_BATCH // (len(log.schema.categories + log.schema.numeric) + 1), 2**14), 2**17)
        batches = partial(log.iter_batches, batch_rows)
        return cls(log.summary, log.schema, log.start_us, log.end_us, log.assumed_delay, batches, log.is_portable)


def get_required_columns(log: Log, specs: Iterable[ArmSpec]) -> tuple[set[str], set[str], set[str]]:
    """Return the features, the raw columns that models read, and those that policies and segments read."""
    features, model_columns, other_columns = set[str](), set[str](), set[str]()
    for spec in specs:
        features.update(spec.warmup.features)
        model_columns.update(inputs.get_raw_columns(spec.warmup.model) or ())
        other_columns.update(spec.metrics.by)
        if spec.delivery:
            other_columns.update(delivery.get_policy_columns(spec.delivery.policy, lambda: log.pre_impression_columns))
    return features, model_columns, other_columns


def _add_required_columns(log: Log, specs: Iterable[ArmSpec]) -> Log:
    features, model_columns, other_columns = get_required_columns(log, specs)
    extended_log = log.with_columns(features=sorted(features), raw=sorted(model_columns | other_columns))
    for column in sorted((model_columns | other_columns).difference(log.summary.features)):
        if normalize_name(column) not in log.pre_impression_columns:
            raise InputError(
                f"{column} is not known until after the ad is shown, so no model, policy or segment may use it. "
                "Use a column that is known before. If this is a feature that was left out in error, name it in "
                "--features."
            )
    if not log.schema.value_known_before and any(spec.pricing == "cpm" for spec in specs):
        raise InputError(
            "--pricing cpm earns each ad's value when it is shown, but in this log the value follows a click. "
            "Use --pricing cpc, or name the price of every impression with --column value=NAME."
        )
    return extended_log
