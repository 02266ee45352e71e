"""The dataset overview that `fungiclef check DATA --out page.html` writes."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

import numpy as np
import pandas as pd

from fungiclef.class_index import UNKNOWN
from fungiclef.config.loading import find_config_file, load_config
from fungiclef.config.schema import Config
from fungiclef.data.checks import CheckResult
from fungiclef.data.dataset import Dataset
from fungiclef.data.transforms import TrainTransform
from fungiclef.errors import UserError
from fungiclef.io import write_text
from fungiclef.reports.html import load_thumbnail, render_template

_MAX_SAMPLED_CLASSES = 12
_IMAGES_PER_CLASS = 5
_TEST_IMAGE_COUNT = 20
_AUGMENTED_IMAGE_COUNT = 4
_VIEWS_PER_IMAGE = 7
_BIN_LABELS_BY_LOWER_EDGE = {
    1: "1",
    2: "2 to 4",
    5: "5 to 9",
    10: "10 to 29",
    30: "30 to 99",
    100: "100 to 299",
    300: "300 or more",
}


@dataclass(frozen=True)
class AugmentationSample:
    """One training image and several of its augmented views."""

    class_name: str
    path: str
    views: list[np.ndarray]


def write_data_page(
    dataset: Dataset, check_result: CheckResult, output_path: Path, config_name: str | None = None
) -> None:
    """Write an HTML page with the dataset's problems, class distribution, sample images and augmented views.

    A table that fails to load is omitted, so a dataset with errors gets a page too.

    Args:
        dataset: The dataset to show.
        check_result: What `check_dataset` returned for it.
        output_path: The HTML file to write.
        config_name: The name or path of the training config whose augmentation is shown. None uses the defaults.
    """
    config = load_config(Config, find_config_file(config_name)) if config_name else Config()
    labeled_table = test_table = pd.DataFrame(columns=["label", "name", "observation", "path"])
    with suppress(UserError):  # check_result contains the error
        labeled_table = dataset.train_val_table
    with suppress(UserError):
        test_table = dataset.get_table("test")

    known_rows = labeled_table[labeled_table["label"] != UNKNOWN]
    class_table = _build_class_table(known_rows)
    readable_rows = _shuffle_readable_rows(known_rows, check_result.unreadable_paths)
    readable_test_rows = _shuffle_readable_rows(test_table, check_result.unreadable_paths)

    page = render_template(
        "data.html",
        dataset_name=dataset.root.name,
        check_result=check_result,
        image_size=config.data.image_size,
        labeled_table=labeled_table,
        test_table=test_table,
        class_rows=class_table.to_dict("index"),
        size_histogram=_compute_size_histogram(class_table["image_count"]),
        class_samples=_sample_class_images(readable_rows, class_table),
        test_samples=_select_diverse_paths(readable_test_rows, _TEST_IMAGE_COUNT),
        augmentation_samples=_create_augmentation_samples(readable_rows, class_table, config),
    )
    write_text(output_path, page)


def _build_class_table(known_rows: pd.DataFrame) -> pd.DataFrame:
    """Return one row per class, indexed by class id, in descending order of image count."""
    class_table = known_rows.groupby("label").agg(
        name=("name", "first"), image_count=("path", "size"), observation_count=("observation", "nunique")
    )
    class_table["name"] = [name or f"class {class_id}" for class_id, name in class_table["name"].items()]
    return class_table.sort_values("image_count", ascending=False, kind="stable")


def _compute_size_histogram(image_counts: pd.Series) -> dict[str, int]:
    """Return the number of classes in each bin, without the leading and trailing empty bins."""
    bin_indices = np.digitize(image_counts, list(_BIN_LABELS_BY_LOWER_EDGE)) - 1
    class_counts = np.bincount(bin_indices).tolist()  # ends at the bin of the largest class
    bins = zip(_BIN_LABELS_BY_LOWER_EDGE.values(), class_counts, strict=False)
    return dict(dropwhile(lambda label_and_count: label_and_count[1] == 0, bins))


def _shuffle_readable_rows(table: pd.DataFrame, unreadable_paths: set[str]) -> pd.DataFrame:
    return table[~table["path"].isin(unreadable_paths)].sample(frac=1, random_state=0)


def _sample_class_images(rows: pd.DataFrame, class_table: pd.DataFrame) -> dict[int, list[str]]:
    """Return image paths by class id, for classes that are evenly spaced from the largest to the smallest."""
    num_classes = len(class_table)
    ranks = np.linspace(0, num_classes - 1, min(_MAX_SAMPLED_CLASSES, num_classes)).round().astype(int)
    return {
        class_id: _select_diverse_paths(rows[rows["label"] == class_id], _IMAGES_PER_CLASS)
        for class_id in class_table.index[np.unique(ranks)]
    }


def _select_diverse_paths(rows: pd.DataFrame, count: int) -> list[str]:
    """Return `count` image paths, taken round-robin from the observations."""
    index_in_observation = rows.groupby("observation").cumcount().to_numpy()
    order = np.argsort(index_in_observation, kind="stable")
    return rows["path"].iloc[order[:count]].tolist()


def _create_augmentation_samples(
    rows: pd.DataFrame, class_table: pd.DataFrame, config: Config
) -> list[AugmentationSample]:
    transform = TrainTransform(config.augment, config.data.image_size)
    rng = np.random.default_rng(0)
    samples = []
    for row in rows.drop_duplicates("label").head(_AUGMENTED_IMAGE_COUNT).itertuples():
        image = load_thumbnail(row.path, 2 * config.data.image_size)
        if image is not None:
            views = [transform(image, rng) for _ in range(_VIEWS_PER_IMAGE)]
            samples.append(AugmentationSample(class_table["name"][row.label], row.path, views))
    return samples
