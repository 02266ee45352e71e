"""A small synthetic dataset in the 2022 layout: long-tailed, with unknown species and informative metadata."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageColor, ImageDraw

from fungiclef.class_index import UNKNOWN
from fungiclef.io import write_text

SOLUTION_FILENAME = "solution.csv"
_IMAGE_SIZE = 96
_HABITATS = ("deciduous woodland", "meadow", "coniferous woodland", "bog")
_SUBSTRATES = ("soil", "dead wood (including bark)")
_EPITHETS = ("verna", "autumnalis")
_CAP_RADII = ((36, 22), (26, 36), (32, 30))
_NUM_UNKNOWN_PAIRS = 3
_FIRST_OBSERVATION_ID = 3_000_000_001


def generate_synthetic_dataset(directory: Path, num_species: int = 16, max_observations: int = 40) -> None:
    """Write images, tables and a solution file to `directory`, unless it already has the solution file.

    Species come in pairs with the same appearance, and differ in habitat, substrate and season. The output is
    deterministic.

    Args:
        directory: The output directory.
        num_species: The number of known species.
        max_observations: The number of training observations of the most frequent species.
    """
    if (directory / SOLUTION_FILENAME).exists():
        return
    rng = np.random.default_rng(0)
    num_pairs = num_species // 2 + _NUM_UNKNOWN_PAIRS
    observation_id = _FIRST_OBSERVATION_ID
    rows = []
    for split, observation_counts in _compute_observation_counts(num_species, max_observations).items():
        image_directory = directory / ("DF21" if split == "test" else "DF20")
        image_directory.mkdir(parents=True, exist_ok=True)
        labels = np.repeat(np.arange(len(observation_counts)), observation_counts)
        for label in rng.permutation(labels).tolist():
            observation = _sample_metadata(label, rng) | {
                "split": split,
                "observation": observation_id,
                "class_id": label if label < num_species else UNKNOWN,
            }
            for index in range(rng.integers(1, 4)):
                file_name = f"{index}-{observation_id}.JPG" if split == "test" else f"{observation_id}-{index}.JPG"
                _draw_mushroom(label // 2, num_pairs, rng).save(image_directory / file_name, quality=90)
                rows.append(observation | {"image_id": file_name})
            observation_id += 1
    _write_tables(pd.DataFrame(rows), directory)


def _compute_observation_counts(num_species: int, max_observations: int) -> dict[str, np.ndarray]:
    """Return the number of observations of each species, by split. Only test has unknown species."""
    pair_ranks = 1 + np.arange(num_species) // 2
    train_counts = np.maximum(4, max_observations / np.sqrt(pair_ranks) ** 1.6).astype(int)
    test_counts = np.concatenate([np.full(num_species, 8), np.full(2 * _NUM_UNKNOWN_PAIRS, 3)])
    return {"train": train_counts, "val": np.full(num_species, 4), "test": test_counts}


def _sample_metadata(label: int, rng: np.random.Generator) -> dict[str, object]:
    pair_index, index_in_pair = divmod(label, 2)
    has_typical_substrate, has_typical_habitat = rng.random(2) < 0.95
    return {
        "month": float((3 + 6 * index_in_pair + rng.integers(-1, 2)) % 12 + 1),
        "day": float(rng.integers(1, 29)),
        "countryCode": rng.choice(["DK", "DK", "SE", "NO"]),
        "Substrate": _SUBSTRATES[index_in_pair] if has_typical_substrate else "",
        "Habitat": _HABITATS[label % 4] if has_typical_habitat else rng.choice(_HABITATS),
        "scientificName": f"Synthetica{pair_index} {_EPITHETS[index_in_pair]}",
    }


def _draw_mushroom(pair_index: int, num_pairs: int, rng: np.random.Generator) -> Image.Image:
    """Draw a mushroom whose cap shape, hue and spots depend on `pair_index`."""
    background = rng.normal((70, 80, 50), 18, (_IMAGE_SIZE // 8, _IMAGE_SIZE // 8, 3)).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(background).resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BICUBIC)
    x, y = _IMAGE_SIZE / 2 + rng.normal(0, 4, 2)
    radius_x, radius_y = rng.uniform(0.85, 1.15) * np.array(_CAP_RADII[pair_index % 3])
    # The stride of 4 puts the hues of unknown species between those of known ones.
    hue = (360 * (pair_index * 4 % num_pairs) / num_pairs + rng.normal(0, 4)) % 360
    spot_offsets = rng.uniform(-0.55, 0.55, (6 * (pair_index % 2), 2))

    draw = ImageDraw.Draw(image)
    stem_box = (x - 6, y, x + 6, y + 36)
    draw.rectangle(stem_box, fill=(225, 215, 190))
    cap_box = (x - radius_x, y - radius_y + 6, x + radius_x, y + radius_y + 6)
    draw.chord(cap_box, start=180, end=360, fill=ImageColor.getrgb(f"hsv({hue:.0f},85%,90%)"))
    for offset_x, offset_y in spot_offsets:
        draw.circle((x + offset_x * radius_x, y - abs(offset_y) * radius_y), radius=2.5, fill="white")
    return image


def _write_tables(rows: pd.DataFrame, directory: Path) -> None:
    def write_table(table: pd.DataFrame, file_name: str, **headers: str) -> None:
        write_text(directory / file_name, table.rename(columns=headers).to_csv(index=False))

    tables = {split: table.drop(columns="split") for split, table in rows.groupby("split")}
    for split in ("train", "val"):
        write_table(tables[split], f"DF20-{split}_metadata.csv", observation="gbifID", image_id="image_path")
    test_table = tables["test"].drop(columns=["class_id", "scientificName"])
    write_table(test_table, "FungiCLEF2022_test_metadata.csv", observation="ObservationId", image_id="filename")
    # The solution is written last, because it marks the dataset as complete.
    solution = tables["test"][["observation", "class_id"]].drop_duplicates()
    write_table(solution, SOLUTION_FILENAME, observation="ObservationId", class_id="ClassId")
