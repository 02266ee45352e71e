"""Mapping of a model's classes to the class ids, labels and poison list of a dataset."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from fungiclef.class_index import UNKNOWN, Classes, ClassIndex, match_names
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError, format_items
from fungiclef.scores import Scores

logger = logging.getLogger(__name__)


def create_class_mapper(dataset: Dataset, table: pd.DataFrame, classes: Classes) -> Callable[[Scores], Scores]:
    """Return a function that gives a model's scores the class ids, labels and poison list of `dataset`.

    The classes are matched eagerly, so that a dataset of other species is rejected before inference starts.

    Args:
        dataset: The dataset that is predicted.
        table: The rows of `dataset` that the scores will cover.
        classes: The model's classes.

    Raises:
        UserError: If `dataset` has class ids and names, and none of its names is one of `classes`.
    """
    model_index = classes.index
    data_index = _read_class_index(dataset)
    class_ids, is_absent = _map_class_ids(model_index, data_index, dataset, table)
    if is_absent.any():
        absent_names = format_items(model_index.names[index] or class_ids[index] for index in np.flatnonzero(is_absent))
        logger.warning(
            "The data lacks %d of the model's classes, which are never predicted: %s.", is_absent.sum(), absent_names
        )
    # A submission by name needs the data's spelling. A synonym keeps the model's, by which decisions are matched.
    data_names = np.array([*data_index.names, ""])[model_index.find_indices(data_index)]
    class_names = np.where(data_names != "", data_names, model_index.names)
    is_poisonous = resolve_poison_flags(dataset, model_index)

    def map_classes(scores: Scores) -> Scores:
        scores = replace(scores, class_ids=class_ids, class_names=class_names)
        if is_poisonous is not None:
            scores = replace(scores, poisonous=is_poisonous)
        if is_absent.any():
            scores = replace(scores, origin=scores.origin | {"absent_classes": class_ids[is_absent].tolist()})
        if scores.species and not dataset.has_class_ids and (table["name"] != "").any():
            ids_by_name = match_names(table["name"].unique(), scores.species)
            label_names = table.set_index("image_id")["name"][scores.image_ids]
            scores = replace(scores, labels=label_names.map(ids_by_name).fillna(UNKNOWN).to_numpy(np.int64))
        return scores

    return map_classes


def resolve_poison_flags(dataset: Dataset, class_index: ClassIndex) -> np.ndarray | None:
    """Return the dataset's poison flag for each class of `class_index`, or None if it has no poison list.

    A class that the dataset lacks keeps its flag in `class_index`, because the list does not cover it.
    """
    poisonous_ids = dataset.poisonous_ids
    if poisonous_ids is None:
        return None
    is_listed_by_id = np.isin(class_index.ids, list(poisonous_ids))
    data_index = _read_class_index(dataset)
    if not data_index.names_by_id or not class_index.names_by_id:
        return is_listed_by_id

    data_indices = _find_data_indices(class_index, data_index, dataset)
    is_matched = data_indices >= 0
    is_listed = np.isin(data_index.ids, list(poisonous_ids))[data_indices]
    stored_flags = np.array(class_index.poisonous or False)
    if dataset.has_class_ids and (np.take(data_index.ids, data_indices) == class_index.ids)[is_matched].all():
        # With the same numbering, a list of ids also covers the classes that have no row in the data's tables.
        stored_flags = stored_flags | is_listed_by_id
    return np.where(is_matched, is_listed, stored_flags)


def _read_class_index(dataset: Dataset) -> ClassIndex:
    """Return the classes of the train and val tables. Inference needs neither, so the result may be empty."""
    names_by_id: dict[int, str] = {}
    with suppress(UserError):
        names_by_id = dict(dataset.class_names)
        for split in {"train", "val"}.intersection(dataset.splits):
            labels = np.unique(dataset.get_table(split).get("label", [])).tolist()
            names_by_id = dict.fromkeys(labels, "") | names_by_id
    class_ids = sorted(names_by_id.keys() - {UNKNOWN})
    return ClassIndex.from_ids(class_ids, [names_by_id[class_id] for class_id in class_ids])


def _map_class_ids(
    model_index: ClassIndex, data_index: ClassIndex, dataset: Dataset, table: pd.DataFrame
) -> tuple[np.ndarray, np.ndarray]:
    """Return the output id of each model class, and whether it must never be predicted. Both are `(num_classes,)`."""
    data_indices = _match_classes(model_index, data_index, dataset)
    is_matched = data_indices >= 0
    model_ids = np.array(model_index.ids)
    # If the predicted table is the only one, its classes are its labels, which must not restrict the predictions.
    lists_all_classes = "train" in dataset.splits and len(dataset.splits) > 1
    uses_data_ids = is_matched.any() and (dataset.has_class_ids or lists_all_classes or is_matched.all())
    if not uses_data_ids:
        return model_ids, np.zeros(len(model_ids), bool)

    data_ids = np.array([*data_index.ids, UNKNOWN])[data_indices]
    is_same_numbering = (model_ids == data_ids)[is_matched].all()
    is_absent = ~is_matched & (lists_all_classes or not is_same_numbering)
    if is_same_numbering and not np.isin(model_ids[~is_matched], data_index.ids).any():
        return model_ids, is_absent
    # An unmatched class must not keep an id that means another species in this data.
    max_id = max(*model_ids, *data_index.ids, *table.get("label", []))
    return np.where(is_matched, data_ids, max_id + np.cumsum(~is_matched)), is_absent


def _match_classes(model_index: ClassIndex, data_index: ClassIndex, dataset: Dataset) -> np.ndarray:
    """Like `_find_data_indices`, but reject data of other species, and warn about classes matched only by id."""
    model_names = model_index.names_by_id
    data_names = data_index.names_by_id
    data_indices = _find_data_indices(model_index, data_index, dataset)
    if model_names and data_names and dataset.has_class_ids and (data_indices < 0).all():
        raise UserError(
            f"The model and the data have no species in common. The model has {format_items(model_names.values(), 3)}, "
            f"and the data has {format_items(data_names.values(), 3)}."
        )
    renamed_indices = np.flatnonzero(data_indices != model_index.find_indices(data_index))
    if len(renamed_indices):
        pairs = (f"{model_index.names[index]} = {data_index.names[data_indices[index]]}" for index in renamed_indices)
        logger.warning(
            "%d classes have another name in the data, and are matched by id: %s.",
            len(renamed_indices),
            format_items(pairs),
        )
    return data_indices


def _find_data_indices(model_index: ClassIndex, data_index: ClassIndex, dataset: Dataset) -> np.ndarray:
    """Return the index in `data_index` of each of the model's classes, or -1.

    If the data has class ids, and every match by name confirms the model's id, the other names are taken as synonyms.
    """
    indices_by_name = model_index.find_indices(data_index)
    indices_by_id = data_index.encode_labels(np.array(model_index.ids))
    is_matched = indices_by_name >= 0
    is_same_numbering = is_matched.any() and (indices_by_name == indices_by_id)[is_matched].all()
    return indices_by_id if is_same_numbering and dataset.has_class_ids else indices_by_name
