"""Draw aligned samples of several models' scores that are small enough to fit on.

At most one complete scores file is in memory at a time.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fungiclef.decision.ensemble import combine_scores
from fungiclef.decision.local_score import get_targets_and_groups
from fungiclef.errors import UserError, format_items
from fungiclef.scores import Scores, ScoresCollection

_MAX_VALIDATION_OBSERVATIONS = 12_000
_MAX_TEST_OBSERVATIONS = 5000
_MAX_SAMPLE_VALUES = 60_000_000  # observations x classes x models
_SMALL_SAMPLE_SIZE = 1500  # observations: the memory limit never goes below this, and smaller files are resampled
_NUM_RESAMPLES = 4
_MIN_OVERLAP_FRACTION = 0.9
_SUFFICIENT_OVERLAP_IMAGES = 10_000


def sample_test_scores(members: Sequence[Scores]) -> list[Scores]:
    """Return each member's scores of the same random sample of observations."""
    first = members[0]
    observations = first.observations
    sample_size = _limit_sample_size(_MAX_TEST_OBSERVATIONS, len(first.class_ids), len(members))
    is_sampled = _sample_groups(np.arange(len(observations)), sample_size)
    sample = _drop_unused_arrays(first).take(np.flatnonzero(is_sampled[observations.observation_indices]))
    del first  # before the next file is loaded
    return [sample, *(align_to_sample(members[index], sample) for index in range(1, len(members)))]


def align_to_sample(scores: Scores, sample: Scores) -> Scores:
    """Return the rows of `scores` for the images of `sample`, in its order of images and classes."""
    return _intersect_images(scores, sample).align_to(sample, scores.get_name("A scores file"))


def combine_validation_scores(members: ScoresCollection, weights: Sequence[float]) -> Scores:
    """Return the weighted mean of the members' scores, on a sample of the validation images that all of them have.

    Raises:
        UserError: If the members have no image in common.
    """
    if len(members) == 1:
        return members[0]
    samples = ValidationSampler(members).sample(range(len(members)))
    if not samples:
        raise UserError("The models have no validation image in common.")
    combined = combine_scores(samples, weights)
    return replace(combined, origin=combined.origin | {"file": "the ensemble's validation scores"})


class ValidationSampler:
    """Samples the validation scores of models whose validation sets may differ.

    Args:
        members: Each model's labeled validation scores.
        test_image_counts: The image count of each test observation. If it is given, images are dropped from the
            validation observations to match its distribution.

    Raises:
        UserError: If a member has no labels, or holds scores of the test split.
    """

    def __init__(self, members: Sequence[Scores], test_image_counts: np.ndarray | None = None) -> None:
        self._members = members
        self._test_image_counts = test_image_counts
        self._summaries: list[Scores] = []
        # Members usually cover the same images, so caching their rows of the first sample avoids a second read.
        self._cached_samples: list[Scores] = []
        for index in range(len(members)):
            scores = members[index]
            self._summaries.append(_summarize_validation(scores))
            first_sample = self._cached_samples[0] if index else self._sample_images(self._summaries[0])
            self._cached_samples.append(_intersect_images(scores, first_sample))
            del scores  # before the next file is loaded
        self.names = [summary.get_name(f"model {index + 1}") for index, summary in enumerate(self._summaries)]

    def __len__(self) -> int:
        return len(self._members)

    def find_overlapping_members(self) -> list[int]:
        """Return the indices of the members that have nearly all of the largest validation set, or enough of it."""
        sizes = [len(summary.image_ids) for summary in self._summaries]
        order = np.argsort(np.negative(sizes), kind="stable").tolist()
        min_overlap = min(_MIN_OVERLAP_FRACTION * max(sizes), _SUFFICIENT_OVERLAP_IMAGES)
        model_indices = []
        common_ids = pd.Index(self._summaries[order[0]].image_ids)
        for index in order:
            intersection = common_ids.intersection(self._summaries[index].image_ids)
            if len(intersection) >= min_overlap:
                model_indices.append(index)
                common_ids = intersection
        return sorted(model_indices)

    def sample(self, model_indices: Sequence[int], seed: int = 0) -> list[Scores]:
        """Return the selected members' scores of one sample of their common images, or [] if they have none.

        Args:
            model_indices: The members to sample.
            seed: Selects the images within the observations. The observations do not depend on it.

        Raises:
            UserError: If the members have conflicting labels.
        """
        summaries = [self._summaries[index] for index in model_indices]
        common = next((summary for summary in summaries if summary.groups is not None), summaries[0])
        for summary in summaries:
            common = _intersect_images(common, summary)
        if not len(common.image_ids):
            return []
        common = self._sample_images(common, seed)

        samples = []
        for index in model_indices:
            cached_sample = self._cached_samples[index]
            is_cached = pd.Index(common.image_ids).isin(cached_sample.image_ids).all()
            samples.append(align_to_sample(cached_sample if is_cached else self._members[index], common))
        labels = _merge_labels(samples)
        is_excluded = np.any([_find_temporarily_withheld(sample, labels) for sample in samples], 0)
        samples = [replace(sample, labels=labels, groups=common.groups) for sample in samples]
        if is_excluded.any():
            samples = [sample.take(np.flatnonzero(~is_excluded)) for sample in samples]
        return samples

    def resample(self, model_indices: Sequence[int]) -> list[list[Scores]]:
        """Return samples with other seeds, if there are few observations and one sample omits some of their images."""
        summary = self._summaries[model_indices[0]]
        if len(summary.observations) > _SMALL_SAMPLE_SIZE or self._test_image_counts is None:
            return []
        if len(self._sample_images(summary).image_ids) == len(summary.image_ids):
            return []
        return [self.sample(model_indices, seed) for seed in range(1, 1 + _NUM_RESAMPLES)]

    def _sample_images(self, summary: Scores, seed: int = 0) -> Scores:
        observations = summary.observations
        rng = np.random.default_rng(seed)
        if self._test_image_counts is None:
            image_counts = observations.sizes.copy()
        else:
            image_counts = _match_image_counts(observations.sizes, self._test_image_counts, rng)
        _, groups = get_targets_and_groups(summary)
        sample_size = _limit_sample_size(_MAX_VALIDATION_OBSERVATIONS, len(summary.class_ids), len(self))
        image_counts[~_sample_groups(groups, sample_size)] = 0
        # The images are drawn at random, because an observation's first images tend to be its best.
        observation_indices = observations.observation_indices
        random_keys = pd.Series(rng.random(len(observation_indices)))
        ranks = random_keys.groupby(observation_indices).rank().to_numpy()
        return summary.take(np.flatnonzero(ranks <= image_counts[observation_indices]))


def _summarize_validation(scores: Scores) -> Scores:
    """Check that `scores` can be fitted on, and return it without its logits."""
    if scores.origin.get("split") == "test":
        name = scores.get_name("A scores file")
        raise UserError(f"{name} holds scores of the test split, whose labels are never fitted on. Use a val.npz.")
    get_targets_and_groups(scores)  # raises if there are no labels
    return replace(_drop_unused_arrays(scores), logits=np.empty((len(scores.logits), 0)))


def _intersect_images(scores: Scores, other: Scores) -> Scores:
    """Return the rows of `scores` whose images are also in `other`."""
    scores = _drop_unused_arrays(scores)
    is_common = pd.Index(scores.image_ids).isin(other.image_ids)
    return scores if is_common.all() else scores.take(np.flatnonzero(is_common))


def _drop_unused_arrays(scores: Scores) -> Scores:
    return replace(scores, embeddings=None, paths=None)


def _limit_sample_size(max_observations: int, num_classes: int, model_count: int) -> int:
    memory_limit = _MAX_SAMPLE_VALUES // (num_classes * model_count)
    return min(max_observations, max(_SMALL_SAMPLE_SIZE, memory_limit))


def _sample_groups(groups: np.ndarray, sample_size: int) -> np.ndarray:
    """Return a deterministic mask that selects about `sample_size` rows, in whole groups."""
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    random_keys = np.random.default_rng(0).random(len(unique_groups))
    return random_keys[group_indices] < sample_size / len(groups)


def _match_image_counts(
    available_counts: np.ndarray, test_image_counts: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return random image counts of at most `available_counts`, distributed like `test_image_counts` if possible."""
    image_counts = np.ones_like(available_counts)
    rows = rng.permutation(len(available_counts))
    for count in range(2, test_image_counts.max() + 1):
        expected_row_count = round(len(available_counts) * np.mean(test_image_counts >= count))
        rows = rows[available_counts[rows] >= count][:expected_row_count]
        image_counts[rows] = count
    return image_counts


def _merge_labels(samples: list[Scores]) -> np.ndarray:
    """Return the ensemble's labels. A class is unknown to it only if it is unknown to every member."""
    member_labels = np.array([sample.labels for sample in samples])
    labels = member_labels.max(0)
    is_conflict = ((member_labels >= 0) & (member_labels != labels)).any(0)
    if is_conflict.any():
        raise UserError(
            f"The validation scores have conflicting labels for {is_conflict.sum()} images: "
            f"{format_items(samples[0].image_ids[is_conflict])}. Score every model with the same labels."
        )
    return labels


def _find_temporarily_withheld(sample: Scores, labels: np.ndarray) -> np.ndarray:
    """Return a mask of the images whose class the model learned only after validation. They would understate it."""
    is_withheld = labels != sample.labels
    if sample.identity.id:  # every run that records a model id learns its withheld classes at the end
        return is_withheld
    class_counts = np.zeros(len(sample.class_ids)) if sample.class_counts is None else sample.class_counts
    return is_withheld & np.isin(labels, sample.class_ids[class_counts > 0])
