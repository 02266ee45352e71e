import numpy as np
import pandas as pd
import pytest

import fungiclef
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError
from fungiclef.scores import Scores
from support import create_noisy_logits, read_predictions, run_command


@pytest.fixture(scope="module")
def split_table(data_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("split") / "split.csv"
    run_command("split", "--data", data_directory, "--out", path)
    return pd.read_csv(path)


def write_predictions(file_format, logits, rows, class_names, path):
    """Write `logits` as an external trainer might. The formats with image ids list the rows in reverse."""
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    if file_format == "npy":
        np.save(path, logits.astype(np.float16))
    elif file_format == "npz":
        np.savez(path, probs=probabilities[::-1], image_ids=rows["image_id"][::-1].to_numpy(object))
    elif file_format == "headerless.csv":
        np.savetxt(path, logits, delimiter=",")
    elif file_format == "indexed.csv":
        pd.DataFrame(logits).add_prefix("logit_").to_csv(path)
    else:
        table = pd.DataFrame(probabilities, columns=class_names).assign(filename=rows["file"].tolist(), fold=0)
        table.iloc[::-1, ::-1].to_csv(path, index=False, sep=";", decimal=",")
    return path


def test_split_marks_the_validation_images_of_training(split_table, trained_run):
    assert set(split_table["image_id"][split_table["held_out"]]) == set(Scores.load(trained_run / "val.npz").image_ids)


@pytest.mark.parametrize("file_format", ["npy", "npz", "headerless.csv", "indexed.csv", "named.csv"])
def test_imported_run_joins_an_ensemble(file_format, split_table, trained_run_pair, data_directory, tmp_path):
    class_names = Dataset(data_directory).classes.names
    solution_path = data_directory / "solution.csv"
    labeled_rows = split_table[split_table["split"] != "test"]
    test_rows = split_table[split_table["split"] == "test"]
    test_targets = test_rows["observation_id"].astype(str).map(read_predictions(solution_path)).astype(int)
    val_logits = create_noisy_logits(labeled_rows["class_id"], num_classes=6, signal=4, seed=0)
    test_logits = create_noisy_logits(test_targets, num_classes=6, signal=4, seed=1)
    val_path = write_predictions(file_format, val_logits, labeled_rows, class_names, tmp_path / f"val.{file_format}")
    test_path = write_predictions(file_format, test_logits, test_rows, class_names, tmp_path / f"test.{file_format}")

    imported_run = tmp_path / "imported"
    run_command("import", "--data", data_directory, "--val", val_path, "--test", test_path, "--out", imported_run)
    imported_logits = Scores.load(imported_run / "test.npz").logits
    np.testing.assert_allclose(np.diff(imported_logits), np.diff(test_logits), atol=0.02)
    answers = fungiclef.decide([trained_run_pair[0], imported_run], fit=[imported_run, trained_run_pair[0]])
    assert fungiclef.evaluate(answers, truth=solution_path)["known_accuracy"] > 0.8
    assert fungiclef.leaderboard(imported_run)["score"][0] > 0.9


def test_wrong_row_count_is_rejected(data_directory, tmp_path):
    with pytest.raises(UserError, match=r"\b7\b"):
        fungiclef.import_scores(data=data_directory, out=tmp_path, test=np.zeros((7, 6)))


def test_wrong_class_count_is_rejected(data_directory, tmp_path):
    row_count = len(Dataset(data_directory).get_table("test"))
    with pytest.raises(UserError, match=r"\b5\b"):
        fungiclef.import_scores(data=data_directory, out=tmp_path, test=np.zeros((row_count, 5)))
