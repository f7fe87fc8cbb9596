"""Every random draw is a hash of seed, purpose and impression, so arms and scenarios get the same draws."""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from simulator.kernel import kernel


def draw_uniform(seed: int, purpose: str, keys: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Return one uniform number in (0, 1) for each of `keys`."""
    salt = np.uint64(int.from_bytes(blake2b(f"{seed}:{purpose}".encode(), digest_size=8).digest(), "little"))
    out = np.empty(len(keys))
    _fill_uniform(np.require(keys, np.uint64, ["C", "W"]), salt, out)
    return out


@kernel
def _fill_uniform(keys: NDArray[np.uint64], salt: np.uint64, out: NDArray[np.float64]) -> None:
    for row in range(len(keys)):
        bits = (keys[row] ^ salt) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> np.uint64(31)
        out[row] = (np.int64(bits >> np.uint64(12)) + 0.5) / 2.0**52
