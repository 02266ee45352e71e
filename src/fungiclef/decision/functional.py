"""Stateless array operations on logits and probabilities. They need NumPy only."""

import numpy as np

_MIN_PROBABILITY = 1e-30


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax over the last axis, in the dtype of `logits`."""
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return np.divide(exponentials, exponentials.sum(-1, keepdims=True), out=exponentials)


def safe_log(probabilities: np.ndarray) -> np.ndarray:
    """Return the logarithm, clamped so that a probability of 0 gives a finite value."""
    return np.log(np.maximum(probabilities, _MIN_PROBABILITY))


def find_top_k(values: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of each row's `k` largest values in descending order, `(num_rows, min(k, row_size))`."""
    k = min(k, values.shape[1])
    indices = np.argpartition(-values, k - 1, axis=1)[:, :k]
    order = np.argsort(-np.take_along_axis(values, indices, axis=1), axis=1, kind="stable")
    return np.take_along_axis(indices, order, axis=1)
