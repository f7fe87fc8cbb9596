"""The confidence interval of a click rate."""

from typing import Any

import numpy as np


def compute_wilson_bound(rate: Any, sample_size: Any, z: float) -> Any:
    """Return one end of the Wilson score interval, for scalars or arrays: the lower end if `z` is negative."""
    center = rate + z**2 / (2 * sample_size)
    margin = z * np.sqrt(rate * (1 - rate) / sample_size + (z / (2 * sample_size)) ** 2)
    return (center + margin) / (1 + z**2 / sample_size)
