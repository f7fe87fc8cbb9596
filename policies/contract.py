"""The input and the interface of a policy.

A policy may also have `columns`, the names of the log columns that it reads, and `counts`, a mapping from a name to
each count of `policies.counts` that it reads.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
Reader = Callable[[str, NDArray[np.int64]], NDArray[Any]]


class Wave:
    """A group of ads to decide, in unspecified order. Each access returns a new array with one entry per ad.

    The attributes are `score`, `value`, `time_us`, the feedback features and the names in the policy's `counts`.
    `wave["country"]` is one of the policy's `columns`.
    """

    __slots__ = ("_read_attribute", "_read_column", "_rows")

    def __init__(self, rows: NDArray[np.int64], read_attribute: Reader, read_column: Reader) -> None:
        self._rows, self._read_attribute, self._read_column = rows, read_attribute, read_column

    def __len__(self) -> int:
        return len(self._rows)

    def __getattr__(self, name: str) -> NDArray[Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._read_attribute(name, self._rows)

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self._read_column(column, self._rows)


class Priority(Protocol):
    def priority(self, wave: Wave) -> FloatArray:
        """Return one finite number per ad, computed from its own row only. The pacer withholds the lowest."""
        ...


class Rule(Protocol):
    def show(self, wave: Wave) -> NDArray[np.bool_]:
        """Return whether to show each ad, computed from its own row only. The result is applied without pacing."""
        ...
