"""Finding contributions that are copies of others, even with some entries changed or all signs flipped."""

import numpy as np
from numpy.typing import NDArray

# Two trainers' dithers are independent, so even the same movement seldom gives a cosine above a half.
ALIKE = 0.875
IDENTICAL = 0.995
LEAST_ENTRIES = 64  # fewer can be alike by chance
# A sketch's buckets are scaled to this at most, so that their dot products are exact in any order of summing.
LARGEST = 1 << 20


def find_copies(sketches: NDArray[np.int64], entries: list[int]) -> list[int]:
    """The rows that are far more like an earlier row than rows usually are."""
    rows = np.flatnonzero(np.array(entries) >= LEAST_ENTRIES)
    if len(rows) < 2:
        return []
    scaled = (sketches[rows] // (1 + np.abs(sketches[rows]).max(1, keepdims=True) // LARGEST)).astype(
        np.float64
    )
    dots = scaled @ scaled.T
    lengths = np.sqrt(np.maximum(dots.diagonal(), 1))
    cosines = np.tril(np.abs(dots) / lengths / lengths[:, None], -1)
    # Trainers that take very many steps on a small task can all be alike.
    pairs = np.sort(cosines[np.tril_indices(len(rows), -1)])
    threshold = min(max(ALIKE, 1 - (1 - pairs[(len(pairs) - 1) // 2]) / 4), IDENTICAL)
    return list(map(int, rows[cosines.max(1) > threshold]))
