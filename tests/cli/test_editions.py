"""Each edition's layout, with its headers and irregularities, through train, infer and evaluate."""

import json
import shutil

import pandas as pd
import pytest

from api_support import write_layout
from fungiclef.data.dataset import Dataset
from support import infer_scores, read_predictions, run_command, train_run, write_file

DANISH_COLUMNS = {"image_id": "image_path", "observation": "observationID", "label": "class_id", "habitat": "Habitat"}
FUNGITASTIC_COLUMNS = {
    "image_id": "filename",
    "observation": "observationID",
    "label": "category_id",
    "habitat": "habitat",
}
NAME_ONLY_COLUMNS = {"image_id": "image_path", "observation": "gbifID", "name": "scientificName"}
LABELED_SPLITS_2023 = {
    "train": ("FungiCLEF2023_train_metadata_PRODUCTION.csv", "DF20", DANISH_COLUMNS),
    "val": ("FungiCLEF2023_val_metadata_PRODUCTION.csv", "DF21", DANISH_COLUMNS),
}
LAYOUTS = {
    "2022": {
        "train": ("DF20-train_metadata.csv", "DF20-300px/DF20_300", NAME_ONLY_COLUMNS | {"label": "class_id"}),
        "test": (
            "FungiCLEF2022_test_metadata.csv",
            "DF21-images-300/DF21_300",
            {"image_id": "filename", "observation": "ObservationId"},
        ),
    },
    "2023": {
        **LABELED_SPLITS_2023,
        "test": ("FungiCLEF2023_public_test_metadata_PRODUCTION.csv", "DF21", DANISH_COLUMNS),
    },
    "2024": {
        **LABELED_SPLITS_2023,
        "test": ("FungiCLEF2024_TestMetadata.csv", "DF21", DANISH_COLUMNS | {"observation": "observation_id"}),
    },
    "2025": {
        split.lower(): (
            f"metadata/FungiTastic-FewShot/FungiTastic-FewShot-{split}.csv",
            f"images/FungiTastic-FewShot/{split.lower()}/300p",
            FUNGITASTIC_COLUMNS,
        )
        for split in ("Train", "Val", "Test")
    },
    "DF20": {
        "train": ("DF20-train_metadata_PROD.csv", "DF20", NAME_ONLY_COLUMNS),
        "val": ("DF20-public_test_metadata_PROD.csv", "DF20", NAME_ONLY_COLUMNS),
    },
    "DF24": {
        "train": ("DanishFungi2024-train.csv", "DF24", DANISH_COLUMNS),
        "val": ("DanishFungi2024-pubtest.csv", "DF24", DANISH_COLUMNS),
    },
    "plain": {"train": ("photos.csv", "", {"image_id": "path", "name": "label"})},
}
SUBMISSION_HEADERS = {
    "2023": "observationID,class_id",
    "2024": "observation_id,class_id",
    "2025": "observationId,predictions",
}


@pytest.fixture
def evaluate_as_json(capsys):
    """Return a function that runs `evaluate --json` and parses its output."""

    def run_evaluate(*arguments):
        capsys.readouterr()
        run_command("evaluate", *arguments, "--json")
        return json.loads(capsys.readouterr().out)

    return run_evaluate


def train_and_infer(directory, submission_path):
    run = train_run(directory, submission_path.with_name("run"), "train.epochs=1")
    return infer_scores(run, directory, submission_path, "--tta", "centre")


@pytest.mark.parametrize("edition", LAYOUTS)
def test_edition_is_detected_and_determines_the_submission_format(edition, data_directory, tmp_path, evaluate_as_json):
    directory = write_layout(data_directory, tmp_path / "data", LAYOUTS[edition])
    dataset = Dataset(directory)
    assert dataset.edition.name == edition
    assert dataset.classes.ids == list(range(6))

    submission_path = tmp_path / "submission.csv"
    train_and_infer(directory, submission_path)
    assert submission_path.read_text().splitlines()[0] == SUBMISSION_HEADERS.get(edition, "ObservationId,ClassId")
    assert evaluate_as_json(submission_path, "--data", directory)["valid"]
    if edition == "2025":
        assert all(sorted(cell.split()) == list("012345") for cell in read_predictions(submission_path).values())
        assert evaluate_as_json(submission_path, "--truth", data_directory / "solution.csv")["metric"] == "recall_at_5"


def test_kaggle_layout_keeps_the_sample_submission_format(data_directory, tmp_path, caplog, evaluate_as_json):
    layout = {"train": ("train.csv", "train_images", {"image_id": "image_id", "name": "label"})}
    directory = write_layout(data_directory, tmp_path / "data", layout)
    shutil.copytree(data_directory / "DF21", directory / "test_images")
    test_ids = sorted((path.stem for path in (directory / "test_images").iterdir()), reverse=True)
    write_file(directory / "sample_submission.csv", "Id,Expected\n" + "".join(f"{key},0\n" for key in test_ids))
    (directory / "test_images" / f"{test_ids[3]}.JPG").write_bytes(b"")

    submission_path = tmp_path / "submission.csv"
    train_and_infer(directory, submission_path)
    assert any("sample_submission.csv" in message and "test_images" in message for message in caplog.messages)
    predictions = read_predictions(submission_path)
    assert submission_path.read_text().startswith("Id,Expected\n")
    assert list(predictions) == test_ids
    assert set(predictions.values()) <= set(Dataset(data_directory).classes.names)
    assert evaluate_as_json(submission_path, "--data", directory)["valid"]

    directory.rename(tmp_path / "moved")
    run_command("postprocess", submission_path.with_suffix(".npz"), "--out", tmp_path / "repeated.csv")
    assert read_predictions(tmp_path / "repeated.csv") == predictions
    assert evaluate_as_json(submission_path, "--truth", tmp_path / "repeated.csv")["macro_f1"] == 1


def write_research_layout(table, directory, layout):
    """Write the rows of `table` as torchvision's ImageFolder or as CUB-200-2011, with val as the test split."""
    is_test = table["split"] == "val"
    relative_paths = table["name"] + "/" + table["image_id"]
    for source_path, relative_path, is_test_row in zip(table["path"], relative_paths, is_test, strict=True):
        split_directory = "test" if is_test_row else "train"
        path = directory / ("images" if layout == "CUB" else split_directory) / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source_path, path)
    if layout == "CUB":
        index_files = {
            "images": relative_paths,
            "image_class_labels": table["label"] + 1,
            "train_test_split": 1 - is_test,
            "classes": table.groupby(table["label"] + 1)["name"].first(),
        }
        for name, values in index_files.items():
            write_file(directory / f"{name}.txt", "".join(f"{key} {value}\n" for key, value in values.items()))


@pytest.mark.parametrize("layout", ["ImageFolder", "CUB"])
def test_research_layout_works_with_every_command(layout, data_directory, tmp_path, evaluate_as_json):
    table = Dataset(data_directory).train_val_table
    directory = tmp_path / "birds"
    write_research_layout(table, directory, layout)

    submission_path = tmp_path / "submission.csv"
    scores = train_and_infer(directory, submission_path)
    target_names = pd.Series(scores.class_names, scores.class_ids)[scores.labels]
    assert [image_id.split("/")[-2] for image_id in scores.image_ids] == target_names.tolist()

    run_command("analyze-overlap", tmp_path / "submission.npz", "--data", directory, "--out", tmp_path / "report")
    summary = json.loads((tmp_path / "report" / "summary.json").read_text())
    assert summary["items"] == (table["split"] == "val").sum()

    predictions = read_predictions(submission_path)
    is_correct = [predictions[key] for key in scores.observation_ids] == scores.labels.astype(str)
    assert evaluate_as_json(submission_path, "--truth", directory)["known_accuracy"] == pytest.approx(is_correct.mean())
