"""Wraps a plug-in policy, and validates its attributes and its output."""

from collections.abc import Callable, Mapping
from dataclasses import astuple
from typing import Any

import numpy as np
from numpy.typing import NDArray

from policies.contract import Wave
from policies.counts import Count
from simulator.errors import InputError
from simulator.events import BoolArray, FloatArray
from simulator.plugins import PluginSpec
from simulator.policy_specs import parse_span
from simulator.serving.features import FEEDBACK_FEATURES

_RULE_HINT = "To apply it as a rule, write it as show(wave), which returns True for the ads to show."


class PluginPolicy:
    def __init__(self, spec: PluginSpec) -> None:
        self._spec, self._policy = spec, spec.create()
        self.is_rule, is_priority = (callable(getattr(self._policy, method, None)) for method in ("show", "priority"))
        if self.is_rule == is_priority:
            raise spec.create_error("must have one of the methods priority(wave) and show(wave), and not both.")
        self.columns = getattr(self._policy, "columns", ())
        self.counts = getattr(self._policy, "counts", {})
        if isinstance(self.columns, str) or not all(isinstance(column, str) for column in self.columns):
            raise spec.create_error(f'has columns = {self.columns!r}. Use a list of names, such as ["country"].')
        if not isinstance(self.counts, Mapping) or not all(isinstance(count, Count) for count in self.counts.values()):
            raise spec.create_error('must name its counts, as in counts = {"today": policies.counts.Shown(per="1d")}.')
        for name, count in self.counts.items():
            if name in ("score", "value", "time_us", *FEEDBACK_FEATURES):
                raise spec.create_error(f"has a count named {name}, a built-in attribute of a wave. Rename it.")
            try:
                parse_span(str(astuple(count)[0]))
            except InputError as error:
                raise spec.create_error(f"has the count {name} = {count}. {error}") from None
        self._priorities: set[float] = set()  # the first few distinct priorities

    def _call(self, method: Callable[[Wave], Any], wave: Wave, dtype: type | None, expected: str) -> NDArray[Any]:
        output = self._spec.call(lambda: np.asarray(method(wave), dtype))
        if output.shape != (len(wave),):
            raise self._spec.create_error(f"returned shape {output.shape} for {len(wave)} ads, not {expected} per ad.")
        return output

    def show(self, wave: Wave) -> BoolArray:
        shown = self._call(self._policy.show, wave, None, "one boolean")
        if shown.dtype != np.bool_:
            raise self._spec.create_error(f"returned {shown.dtype} values. show(wave) must return booleans.")
        return shown

    def priority(self, wave: Wave) -> FloatArray:
        priority = self._call(self._policy.priority, wave, np.float64, "one number")
        if not np.isfinite(priority).all():
            if np.isnan(priority).any():
                raise self._spec.create_error(
                    "returned NaN. A feedback feature is NaN where it is undefined, as before a first click: "
                    "replace it with np.nan_to_num."
                )
            priority = np.clip(priority, -1e300, 1e300)
        if len(self._priorities) <= 2:
            self._priorities.update(priority.tolist())
        return priority

    def validate_priorities(self) -> None:
        """Reject a policy with fewer than 3 distinct priorities: the random tiebreak would make its decisions."""
        if len(self._priorities) == 1:
            raise self._spec.create_error(f"gave every ad the same priority, as --policy random does. {_RULE_HINT}")
        if len(self._priorities) == 2:
            low, high = sorted(self._priorities)
            raise self._spec.create_error(
                f"gave only the priorities {low:g} and {high:g}, so it is a rule, and pacing it to --keep would "
                f"override it at random. {_RULE_HINT}"
            )
