"""The histogram of validation and test top scores, from which the 2022 winner read the rejection threshold."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fungiclef.io import atomic_write

_NUM_BINS = 50


def plot_top_scores(series: dict[str, np.ndarray], threshold: float | None, score_name: str, path: Path) -> None:
    """Write a PNG with one normalized histogram per entry of `series`, and a line at `threshold`."""
    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    edges = np.histogram_bin_edges(np.concatenate(list(series.values())).astype(float), _NUM_BINS)
    for name, values in series.items():
        counts, _ = np.histogram(values, edges)
        axes.stairs(counts / len(values), edges, fill=True, alpha=0.5, label=f"{name} ({len(values):,})")
    if threshold is not None and np.isfinite(threshold):
        axes.axvline(threshold, color="black", linestyle="--", label=f"threshold {threshold:.2f}")
    axes.set(xlabel=score_name, ylabel="fraction of observations")
    axes.legend(loc="upper right")
    with atomic_write(path, durable=False) as temporary_path:
        figure.savefig(temporary_path, format="png")
