"""The part `priors`: naive-Bayes priors from an observation's month, location, categories and custom columns."""

from collections.abc import Collection, Iterator
from typing import Literal, Self

import numpy as np
import pandas as pd

from fungiclef.class_index import ClassIndex
from fungiclef.data.annotations import CATEGORICAL_FIELDS
from fungiclef.data.metadata import (
    EARTH_RADIUS_KM,
    LOCATION_CELLS_PER_DEGREE,
    compute_knot_positions,
    compute_unit_vectors,
    fit_custom_vocabulary,
    get_prior_fields,
    is_numeric,
)
from fungiclef.decision.parts.base import FitContext, FitResult, LogitAdjustment, ObservationLogits, Proposal
from fungiclef.decision.serialization import StoredModel, stored_as
from fungiclef.scores import iter_row_blocks

_CONCENTRATIONS = (0.5, 1, 2, 4, 8, 16, 32, 64)
_KERNEL_CONCENTRATIONS = (*_CONCENTRATIONS, 256, 1024)
_BANDWIDTHS = {"location": (1.5, 3, 6, 12, 25, 50, 100, 200, 400, 800, 1600), "number": (0.1, 0.3, 1, 3, 10)}
_MAX_LOCATION_BINS = 1024

type KernelKind = Literal["location", "number"]


class NaiveBayesPrior(StoredModel):
    """The distribution of one categorical field in each class, with Dirichlet smoothing toward its marginal."""

    values: list[str]
    counts: list[list[int]]
    """Observations, `(num_values, num_classes)`."""
    concentration: float = stored_as("strength")
    """The number of pseudo-observations from the marginal distribution that are added to each class."""

    @classmethod
    def fit(cls, values: np.ndarray, targets: np.ndarray, num_classes: int) -> Self:
        """Count `values` by class, and select the concentration by leave-one-out likelihood.

        Args:
            values: Strings that are empty where missing, `(num_observations,)`.
            targets: Class indices, or -1 for an unknown class, `(num_observations,)`.
            num_classes: The number of known classes.
        """
        is_valid = (values != "") & (targets >= 0)
        targets = targets[is_valid]
        unique_values, value_indices = np.unique(values[is_valid], return_inverse=True)
        counts = np.zeros((len(unique_values), num_classes), int)
        np.add.at(counts, (value_indices, targets), 1)

        marginals = _compute_marginals(counts)[value_indices, 0]
        joint_counts = counts[value_indices, targets]
        class_counts = counts.sum(0)[targets]

        def compute_log_likelihood(concentration: float) -> float:
            return np.log((joint_counts - 1 + concentration * marginals) / (class_counts - 1 + concentration)).sum()

        concentration = max(_CONCENTRATIONS, key=compute_log_likelihood)
        return cls(values=unique_values.tolist(), counts=counts.tolist(), concentration=concentration)

    def compute_log_ratios(self, values: np.ndarray, num_classes: int) -> np.ndarray:
        """Return log(p(value | class) / p(value)), `(num_observations, num_classes)`: 0 for a missing or new value."""
        counts = np.array(self.counts).reshape(-1, num_classes)
        ratios = (counts / _compute_marginals(counts) + self.concentration) / (counts.sum(0) + self.concentration)
        # get_indexer returns -1 for a missing or new value, which selects the appended row.
        log_ratios = np.log(np.vstack([ratios, np.ones(num_classes)]), dtype=np.float32)
        return log_ratios[pd.Index(self.values).get_indexer(values)]


class KernelPrior(StoredModel):
    """The distribution of the location or of a number in each class: binned counts, smoothed by a Cauchy kernel."""

    kind: KernelKind
    bins: list[str]
    """The grid cells of the location, or the knots of a number."""
    counts: list[tuple[int, int, int]]
    """The bin index, class index and observation count of each pair that occurs."""
    bandwidth: float
    """The kernel's half width at half maximum, in km or in knots."""
    concentration: float
    """The number of pseudo-observations from the marginal distribution that are added to each class."""

    @classmethod
    def fit(cls, kind: KernelKind, values: np.ndarray, targets: np.ndarray) -> Self:
        """Count `values` by class, and select the bandwidth and the concentration by leave-one-out likelihood ratio.

        Args:
            kind: The type of `values`.
            values: Grid cells or numbers as strings, none of them empty, `(num_observations,)`.
            targets: Class indices, none of them negative, `(num_observations,)`.
        """
        from scipy.sparse import csr_array  # slow to import, and not needed for prediction

        if kind == "location":
            bins, bin_indices = _bin_locations(values)
        else:
            bins = fit_custom_vocabulary(values)
            bin_indices = compute_knot_positions(values, bins).round().astype(int)
        counts = csr_array((np.ones(len(targets), np.float32), (targets, bin_indices)), (targets.max() + 1, len(bins)))
        entries = counts.tocoo()
        other_counts = np.bincount(targets)[entries.row] - 1
        points = _compute_points(kind, np.array(bins), bins)
        squared_distances = _compute_squared_distances(points, points)

        log_likelihoods = {}
        for bandwidth in _BANDWIDTHS[kind]:
            smoothed_counts = counts @ _compute_kernel(squared_distances, bandwidth)
            # As in `compute_log_ratios`, without the observation itself.
            joint_counts = np.maximum(smoothed_counts[entries.row, entries.col] - 1, 0)
            scaled_counts = (len(targets) * joint_counts + other_counts) / smoothed_counts.sum(0)[entries.col]
            for concentration in _KERNEL_CONCENTRATIONS:
                ratios = (scaled_counts + concentration) / (other_counts + concentration)
                log_likelihoods[bandwidth, concentration] = entries.data @ np.log(ratios)
        bandwidth, concentration = max(log_likelihoods, key=log_likelihoods.__getitem__)
        triples = np.stack([entries.col, entries.row, entries.data.astype(int)], axis=1).tolist()
        return cls(kind=kind, bins=bins, counts=triples, bandwidth=bandwidth, concentration=concentration)

    def compute_log_ratios(self, values: np.ndarray, num_classes: int) -> np.ndarray:
        """Return log(p(value | class) / p(value)), `(num_observations, num_classes)`: 0 if missing or far from all."""
        bin_indices, class_indices, observation_counts = np.array(self.counts).T
        counts = np.zeros((len(self.bins), num_classes), np.float32)
        counts[bin_indices, class_indices] = observation_counts
        class_counts = counts.sum(0)
        bin_points = _compute_points(self.kind, np.array(self.bins), self.bins)
        distinct_values, value_indices = np.unique(values, return_inverse=True)
        points = _compute_points(self.kind, distinct_values, self.bins)

        log_ratios = np.empty((len(points), num_classes), np.float32)
        for rows in iter_row_blocks(len(points), len(self.bins)):
            kernel = _compute_kernel(_compute_squared_distances(points[rows], bin_points), self.bandwidth)
            smoothed_counts = kernel @ counts
            # One pseudo-observation with the class frequencies makes the ratio 1 where there are no others.
            local_totals = smoothed_counts.sum(1, keepdims=True) + 1
            scaled_counts = (class_counts.sum() * smoothed_counts + class_counts) / local_totals
            log_ratios[rows] = np.log((scaled_counts + self.concentration) / (class_counts + self.concentration))
        return log_ratios[value_indices]


def fit_metadata_priors(
    annotations: pd.DataFrame, class_ids: np.ndarray, fields: Collection[str] | None = None
) -> dict[str, NaiveBayesPrior | KernelPrior]:
    """Return a prior for each of `fields` that `annotations` has, by default all, in the class order of `class_ids`."""
    observations = annotations.drop_duplicates("observation")
    targets = ClassIndex.from_ids(class_ids).encode_labels(observations["label"].to_numpy())
    return {
        name: _fit_prior(name, values, targets, len(class_ids))
        for name, values in get_prior_fields(observations).items()
        if name != "date" and (fields is None or name in fields)
    }


class MetadataPrior(LogitAdjustment):
    """Adds the naive-Bayes log ratio of one metadata field. Each field is a separate proposal."""

    name: Literal["priors"] = "priors"
    field: str
    prior: NaiveBayesPrior | KernelPrior

    @classmethod
    def fit(cls, context: FitContext) -> FitResult:
        annotations = context.settings.annotations
        if not context.scores.metadata.keys() - {"date"}:
            return FitResult(note="off (the scores have no metadata)")
        if annotations is None:
            return FitResult(note="off (needs the training table: pass --data)")
        return FitResult(proposals=cls._iter_proposals(context.validation, annotations))

    @classmethod
    def _iter_proposals(cls, validation: ObservationLogits, annotations: pd.DataFrame) -> Iterator[Proposal]:
        """Yield each field's prior, with a validation term from counts that exclude the observation's fold."""
        scores = validation.scores
        observations = scores.observations
        folds = np.zeros(len(observations)) if scores.folds is None else scores.folds[observations.first_image_indices]
        out_of_fold_priors = {}
        for fold in np.unique(folds):
            is_in_fold = annotations["observation"].isin(observations.ids[folds == fold])
            out_of_fold_priors[fold] = fit_metadata_priors(annotations[~is_in_fold], scores.class_ids, scores.metadata)

        for field, prior in fit_metadata_priors(annotations, scores.class_ids, scores.metadata).items():
            values = validation.get_metadata(field)
            term = np.zeros_like(validation.logits)
            for fold, priors in out_of_fold_priors.items():
                if field in priors:
                    term[folds == fold] = priors[field].compute_log_ratios(values[folds == fold], len(scores.class_ids))
            yield Proposal(cls(field=field, prior=prior), validation_term=term, label=field)

    def evidence(self, state: ObservationLogits) -> np.ndarray:
        return self.prior.compute_log_ratios(state.get_metadata(self.field), num_classes=state.logits.shape[1])


def _fit_prior(field: str, values: np.ndarray, targets: np.ndarray, num_classes: int) -> NaiveBayesPrior | KernelPrior:
    is_valid = (values != "") & (targets >= 0)
    if field in ("month", *CATEGORICAL_FIELDS) or not is_valid.any():
        return NaiveBayesPrior.fit(values, targets, num_classes)
    values, targets = values[is_valid], targets[is_valid]
    if field == "location":
        return KernelPrior.fit("location", values, targets)
    if is_numeric(values):
        return KernelPrior.fit("number", values, targets)
    is_frequent = np.isin(values, fit_custom_vocabulary(values))
    return NaiveBayesPrior.fit(values[is_frequent], targets[is_frequent], num_classes)


def _parse_cells(values: np.ndarray) -> np.ndarray:
    """Convert "ROW COLUMN" strings to `(num_values, 2)` floats, with NaN for any other string."""
    indices = pd.Series(values, dtype=object).str.extract(r"^(-?\d+) (-?\d+)$")
    return indices.to_numpy(float)


def _bin_locations(values: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Merge grid cells until at most `_MAX_LOCATION_BINS` remain. Return their centers, and each value's bin index."""
    distinct_values, value_indices = np.unique(values, return_inverse=True)
    cells = _parse_cells(distinct_values).astype(int)
    bin_size = 1
    while True:
        bins, bin_indices = np.unique(cells // bin_size * bin_size + bin_size // 2, axis=0, return_inverse=True)
        if len(bins) <= _MAX_LOCATION_BINS:
            return [f"{row} {column}" for row, column in bins], bin_indices.ravel()[value_indices]
        bin_size = 2 * bin_size + 1  # an odd size has a center cell


def _compute_points(kind: KernelKind, values: np.ndarray, bins: list[str]) -> np.ndarray:
    """Return `(num_values, num_dimensions)` coordinates in the unit of the bandwidth, with NaN for a missing value."""
    if kind == "location":
        return EARTH_RADIUS_KM * compute_unit_vectors((_parse_cells(values) + 0.5) / LOCATION_CELLS_PER_DEGREE)
    return compute_knot_positions(values, bins)[:, None]


def _compute_squared_distances(points: np.ndarray, bin_points: np.ndarray) -> np.ndarray:
    """Return `(num_points, num_bins)` squared distances, which are infinite for a missing value."""
    squared_distances = (points**2).sum(1)[:, None] + (bin_points**2).sum(1) - 2 * points @ bin_points.T
    return np.where(np.isnan(squared_distances), np.inf, squared_distances).astype(np.float32)


def _compute_kernel(squared_distances: np.ndarray, bandwidth: float) -> np.ndarray:
    """Return the Cauchy kernel, whose heavy tail covers both a species' known sites and its wider range."""
    return 1 / (1 + squared_distances / np.float32(bandwidth**2))


def _compute_marginals(counts: np.ndarray) -> np.ndarray:
    """Return the frequency of each value over all classes, `(num_values, 1)`."""
    return counts.sum(1, keepdims=True) / max(counts.sum(), 1)
