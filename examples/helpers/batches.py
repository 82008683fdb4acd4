"""Batches of one shape, so that a step compiles once."""

import numpy as np


def padded_batches(rows: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Cut `rows` into batches, each with its weights. The last is filled up with zeros of weight 0."""
    padding = -len(rows) % size
    weights = np.pad(np.ones(len(rows), np.float32), (0, padding))
    rows = np.pad(rows, [(0, padding)] + [(0, 0)] * (rows.ndim - 1))
    return [(rows[i : i + size], weights[i : i + size]) for i in range(0, len(rows), size)]
