"""Validation splits that resemble the test set: disjoint observations, and classes that training has not seen."""

import numpy as np
import pandas as pd

from fungiclef.class_index import UNKNOWN
from fungiclef.io import MISSING_CONTENT_HASH

_MIN_DISTINCT_DATES = 20  # fewer suggest a placeholder date
_MAX_OBSERVATIONS_PER_IMAGE = 10  # a file that occurs in more observations is a placeholder for a missing image


def group_observations(table: pd.DataFrame) -> np.ndarray:
    """Return a group index for each row, shape `(num_rows,)`. A group must not be divided between splits.

    A group is an observation, merged with those of the same species on the same day, which tend to look alike, and
    with those that contain a duplicate of one of its images.
    """
    return _merge_groups_with_duplicates(_group_by_species_and_date(table), table)


def assign_folds(table: pd.DataFrame, num_folds: int, unknown_fraction: float) -> np.ndarray:
    """Assign the rows to stratified group folds, and confine a sample of rare classes to one fold each.

    Args:
        table: An annotation table with labels.
        num_folds: The number of folds.
        unknown_fraction: The target fraction of observations whose class is confined to one fold, and is therefore
            unknown when that fold is validated. Ignored if `table` already has unknown labels.

    Returns:
        The fold of each row, shape `(num_rows,)`.
    """
    groups = group_observations(table)
    labels = table["label"].to_numpy()
    group_labels = labels[np.unique(groups, return_index=True)[1]]

    # Shuffle the groups, sort them by class, and assign them round-robin.
    permutation = np.random.default_rng(0).permutation(len(group_labels))
    assignment_order = permutation[np.argsort(group_labels[permutation], kind="stable")]
    group_folds = np.argsort(assignment_order) % num_folds

    class_ids, group_counts = np.unique(group_labels, return_counts=True)
    if UNKNOWN not in class_ids:
        # A class with a single group is already confined to one fold.
        is_singleton = np.isin(labels, class_ids[group_counts == 1])
        target_count = unknown_fraction * table["observation"].nunique() - table["observation"][is_singleton].nunique()
        for index, class_id in enumerate(_sample_rare_classes(table[~is_singleton], target_count)):
            group_folds[groups[labels == class_id]] = index % num_folds
    return group_folds[groups]


def compute_validation_mask(
    table: pd.DataFrame, num_folds: int, fold: int | None, unknown_fraction: float
) -> np.ndarray:
    """Select the validation rows of a train + val table.

    Args:
        table: An annotation table with `label` and `split`.
        num_folds: The number of folds.
        fold: The fold to validate on. With None, the val split is used without the observations that overlap train,
            or fold 0 if no val row remains.
        unknown_fraction: The target fraction of validation observations whose class is withheld from training.

    Returns:
        A boolean mask, shape `(num_rows,)`.
    """
    is_train = (table["split"] == "train").to_numpy()
    is_validation = ~_expand_to_linked_rows(table, is_train)
    if fold is not None or not is_validation.any():
        is_in_fold = assign_folds(table, num_folds, unknown_fraction) == (fold or 0)
        if fold is None and not unknown_fraction:  # no class may be withheld, not even one with a single group
            return is_in_fold & table["label"].isin(table["label"][~is_in_fold]).to_numpy()
        return is_in_fold

    if (table["label"][is_validation] == UNKNOWN).any():
        return is_validation
    target_count = unknown_fraction / (1 - unknown_fraction) * table["observation"][is_validation].nunique()
    is_withheld = table["label"].isin(_sample_rare_classes(table, target_count)).to_numpy()
    return is_validation | _expand_to_linked_rows(table, is_withheld)


def mark_unseen_classes_unknown(train_table: pd.DataFrame, validation_table: pd.DataFrame) -> pd.DataFrame:
    """Return `validation_table` with the label UNKNOWN for each class that `train_table` lacks."""
    labels = validation_table["label"]
    return validation_table.assign(label=labels.where(labels.isin(train_table["label"]), UNKNOWN))


def get_identifying_hashes(table: pd.DataFrame) -> np.ndarray:
    """Return each row's content hash, or MISSING_CONTENT_HASH for a placeholder image or a table without hashes."""
    if "content_hash" not in table:
        return np.full(len(table), MISSING_CONTENT_HASH)
    content_hashes = table["content_hash"]
    duplicates = table[content_hashes.duplicated(keep=False)]
    observation_counts = duplicates.groupby("content_hash")["observation"].nunique()
    placeholder_hashes = observation_counts.index[observation_counts > _MAX_OBSERVATIONS_PER_IMAGE]
    return np.where(content_hashes.isin(placeholder_hashes), MISSING_CONTENT_HASH, content_hashes)


def match_observations_by_hash(table: pd.DataFrame, content_hashes: np.ndarray) -> np.ndarray:
    """Return a mask of all rows of the observations that contain an image with one of `content_hashes`."""
    row_hashes = get_identifying_hashes(table)
    is_match = np.isin(row_hashes, content_hashes) & (row_hashes != MISSING_CONTENT_HASH)
    return table["observation"].isin(table["observation"][is_match]).to_numpy()


def _expand_to_linked_rows(table: pd.DataFrame, mask: np.ndarray) -> np.ndarray:
    """Expand `mask` to entire observations, and to the observations that contain duplicates of their images."""
    groups = _merge_groups_with_duplicates(pd.factorize(table["observation"])[0], table)
    return np.isin(groups, groups[mask])


def _group_by_species_and_date(table: pd.DataFrame) -> np.ndarray:
    observation_indices = pd.factorize(table["observation"])[0]
    observations = table.drop_duplicates("observation")[["label", "year", "month", "day"]]
    is_groupable = observations["month"].notna() & observations["day"].notna() & (observations["label"] != UNKNOWN)
    if len(observations[is_groupable].drop_duplicates(["year", "month", "day"])) < _MIN_DISTINCT_DATES:
        return observation_indices
    date_groups = observations.groupby(list(observations.columns), dropna=False).ngroup().to_numpy()
    singleton_groups = -1 - np.arange(len(observations))
    observation_groups = np.where(is_groupable, date_groups, singleton_groups)
    return pd.factorize(observation_groups[observation_indices])[0]


def _merge_groups_with_duplicates(groups: np.ndarray, table: pd.DataFrame) -> np.ndarray:
    """Return the connected components of the graph in which duplicate images link their groups."""
    content_hashes = get_identifying_hashes(table)
    is_duplicate = pd.Index(content_hashes).duplicated(keep=False) & (content_hashes != MISSING_CONTENT_HASH)
    if not is_duplicate.any():
        return groups
    from scipy.sparse import coo_array, csgraph  # slow to import, and duplicates are rare

    duplicate_groups = groups[is_duplicate]
    first_groups = pd.Series(duplicate_groups).groupby(content_hashes[is_duplicate]).transform("first")
    num_groups = groups.max() + 1
    adjacency = coo_array(
        (np.ones(len(first_groups)), (duplicate_groups, first_groups)), shape=(num_groups, num_groups)
    )
    _, components = csgraph.connected_components(adjacency, directed=False)
    return pd.factorize(components[groups])[0]


def _sample_rare_classes(table: pd.DataFrame, target_count: float) -> list[int]:
    """Sample classes with about `target_count` observations in total, from the rarer half, as novel species are."""
    class_sizes = table.groupby("label")["observation"].nunique().sort_values(kind="stable")
    rare_sizes = class_sizes.iloc[: len(class_sizes) // 2].sample(frac=1, random_state=0)
    preceding_counts = rare_sizes.cumsum() - rare_sizes
    return rare_sizes.index[preceding_counts < target_count].tolist()
