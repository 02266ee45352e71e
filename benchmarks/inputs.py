"""Generate large inputs for the benchmarks: inputs.py KIND OUTPUT_DIRECTORY ARGUMENT..."""

import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from fungiclef.data.dataset import Dataset
from fungiclef.data.filesystem import list_images
from fungiclef.scores import Scores

NUM_CLASSES = 1604
NUM_UNKNOWN_CLASSES = 100
TRAIN_TABLE = "DF20-train_metadata.csv"
VALIDATION_TABLE = "DF20-val_metadata.csv"
TEST_TABLE = "FungiCLEF2022_test_metadata.csv"
LABEL_COLUMNS = ["class_id", "scientificName"]


def format_species_names(labels):
    return [f"Genus{label // 9} epithet{label} (Bull.) Fr." for label in labels]


def create_table(row_count):
    """Return a table with as many columns as the real 2022 table, and two images for each observation."""
    rng = np.random.default_rng(0)
    observation_indices = np.arange(row_count) // 2
    observation_ids = 2_238_000_000 + observation_indices
    labels = observation_indices % NUM_CLASSES
    columns = {
        "gbifID": observation_ids,
        "image_path": [f"{observation_id}-{row}.JPG" for row, observation_id in enumerate(observation_ids)],
        "class_id": labels,
        "scientificName": format_species_names(labels),
        "month": rng.integers(1, 13, row_count).astype(float),
        "day": rng.integers(1, 29, row_count).astype(float),
        "Latitude": rng.uniform(54, 58, row_count).round(6),
        "Longitude": rng.uniform(8, 13, row_count).round(6),
    }
    categories = [f"value {index}" for index in range(31)]
    for name in ("countryCode", "Substrate", "Habitat", *(f"other{index}" for index in range(22))):
        columns[name] = pd.Categorical.from_codes(rng.integers(len(categories), size=row_count), categories)
    return pd.DataFrame(columns)


def write_table(directory, row_count):
    directory.mkdir()
    create_table(int(row_count)).to_csv(directory / TRAIN_TABLE, index=False)


def write_camera_dataset(directory, image_count, source_directory):
    """Write a data set in the 2022 layout whose images are hard links to copies of the source images."""
    (directory / "DF20").mkdir(parents=True)
    table = create_table(int(image_count))
    if len(table) < 1000:
        table["class_id"] %= 8
        table = table.drop(columns="scientificName")
    source_paths = list_images(Path(source_directory))
    copies = [Path(shutil.copy(path, directory / f"{index}.jpg")) for index, path in enumerate(source_paths)]
    for index, name in enumerate(table["image_path"]):
        (directory / "DF20" / name).hardlink_to(copies[index % len(copies)])
    table.to_csv(directory / TRAIN_TABLE, index=False)
    test_table = table.drop(columns=LABEL_COLUMNS, errors="ignore")
    test_table["gbifID"] += 10**9
    test_table.to_csv(directory / TEST_TABLE, index=False)


def write_competition_dataset(directory, labeled_count, test_count):
    """Write a long-tailed data set of 32 px images. A class is a color pattern, and an image is a noisy copy."""
    rng = np.random.default_rng(0)
    table = create_table(int(labeled_count) + int(test_count))
    is_test = table.index >= int(labeled_count)
    observation_indices = table.index.to_numpy() // 2
    frequencies = 1 / (np.arange(NUM_CLASSES) + 26)  # about 30 to 2,000 images for each class
    observation_labels = rng.choice(NUM_CLASSES, observation_indices.max() + 1, p=frequencies / frequencies.sum())
    labels = observation_labels[observation_indices]
    is_unknown = is_test & (observation_indices % 20 == 0)
    is_validation = ~is_test & (observation_indices % 10 == 0)

    patterns = rng.integers(256, size=(NUM_CLASSES + NUM_UNKNOWN_CLASSES, 4, 4, 3))
    pattern_indices = np.where(is_unknown, NUM_CLASSES + labels % NUM_UNKNOWN_CLASSES, labels)
    for name in ("DF20", "DF21"):
        (directory / name).mkdir(parents=True)
    for row, name in enumerate(table["image_path"]):
        pixels = (patterns[pattern_indices[row]] + rng.normal(0, 30, (4, 4, 3))).clip(0, 255).astype(np.uint8)
        cv2.imwrite(str(directory / ("DF21" if is_test[row] else "DF20") / name), cv2.resize(pixels, (32, 32)))

    table = table.assign(class_id=labels, scientificName=format_species_names(labels))
    table[~is_test & ~is_validation].to_csv(directory / TRAIN_TABLE, index=False)
    table[is_validation].to_csv(directory / VALIDATION_TABLE, index=False)
    table[is_test].drop(columns=LABEL_COLUMNS).to_csv(directory / TEST_TABLE, index=False)
    solution = table.assign(class_id=np.where(is_unknown, -1, labels))[is_test]
    solution[["gbifID", "class_id"]].drop_duplicates().to_csv(directory / "solution.csv", index=False)


def write_scores_files(directory, file_count, image_count):
    """Write the scores of models whose top-1 accuracy is about two thirds."""
    rng = np.random.default_rng(0)
    rows = np.arange(int(image_count))
    observation_indices = np.sort(rng.integers(len(rows) * 0.63, size=len(rows)))
    labels = rng.integers(NUM_CLASSES, size=len(rows))[observation_indices]
    observation_ids = (3_008_000_000 + observation_indices).astype("U10")
    image_ids = np.array([f"{row}-{observation_id}.JPG" for row, observation_id in enumerate(observation_ids)])
    for file_index in range(int(file_count)):
        logits = 2 * rng.standard_normal((len(rows), NUM_CLASSES), np.float32)
        logits[rows, labels] += 7.6
        Scores(logits, image_ids, observation_ids, np.arange(NUM_CLASSES), labels).save(directory / f"{file_index}.npz")


def write_test_subset(directory, data_directory, stride):
    """Write a test table with every `stride`-th test observation of a data set."""
    directory.mkdir()
    table = Dataset(data_directory).get_table("test")
    table = table[table["observation"].isin(table["observation"].unique()[:: int(stride)])]
    headers = {"observation": "gbifID", "path": "image_path", "month": "month", "day": "day"}
    table[list(headers)].rename(columns=headers).to_csv(directory / TEST_TABLE, index=False)


GENERATORS = {
    "table": write_table,
    "camera": write_camera_dataset,
    "competition": write_competition_dataset,
    "scores": write_scores_files,
    "test-subset": write_test_subset,
}

if __name__ == "__main__":
    kind, output_directory, *arguments = sys.argv[1:]
    GENERATORS[kind](Path(output_directory), *arguments)
