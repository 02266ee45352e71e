"""The output path policy, for every command that writes to a path that the user names."""

import shutil

import numpy as np
import pandas as pd
import pytest

import fungiclef
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError
from fungiclef.output_paths import TRAINING_RUN, prepare_output_path
from fungiclef.scores import Scores
from support import TINY_OVERRIDES, create_scores, run_command, save_scores, write_file

# Each command line ends with its output option. The second value is a valid suffix for that option.
FILE_COMMANDS = {
    "submission": ("infer --ckpt {run} --data {data} --tta centre --out", ".csv"),
    "classification-table": ("infer {image} --ckpt {run} --tta centre --out", ".csv"),
    "classification-page": ("infer {image} --ckpt {run} --tta centre --out", ".html"),
    "postprocess": ("postprocess {run} --rules entropy --out", ".csv"),
    "pseudo-labels": ("postprocess {run} --rules entropy --out {scratch}/submission.csv --pseudo-labels", ".csv"),
    "ensemble": ("ensemble {run} {other_run} --out", ".npz"),
    "split": ("split --data {data} --out", ".csv"),
    "check": ("check {data} --out", ".html"),
    "export": ("export --ckpt {run} --out", ".safetensors"),
    "convert": ("convert {scratch}/weights.pth --classes {scratch}/classes.csv --out", ".safetensors"),
}
# The second value is a file that the command would write. The report renames its files instead of failing.
DIRECTORY_COMMANDS = {
    "train": (f"train {' '.join(TINY_OVERRIDES)} --config demo_convnext --data {{data}} --out", "run.json"),
    "import": ("import --data {data} --test {run}/test.npz --out", "run.json"),
    "recipe": ("run {data} --recipe demo --out", "submission.csv"),
    "demo": ("run --out", "data/DF20-train_metadata.csv"),
    "export-2024": ("export --ckpt {run} --edition 2024 --out", "script.py"),
    "report": ("analyze-overlap {run} {other_run} --data {data} --out", None),
}
COMMANDS = FILE_COMMANDS | DIRECTORY_COMMANDS


@pytest.fixture
def write_output(trained_run_pair, data_copy, tmp_path_factory):
    """A function that runs an entry of COMMANDS with an output path."""
    paths = {
        "run": trained_run_pair[0],
        "other_run": trained_run_pair[1],
        "data": data_copy,
        "image": min((data_copy / "DF21").iterdir()),
        "scratch": tmp_path_factory.mktemp("scratch"),
    }

    def write(command_name, output_path):
        template, _ = COMMANDS[command_name]
        run_command(*(argument.format(**paths) for argument in template.split()), output_path)

    return write


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_rejected(write_output, command_name, output_path, watched_directory):
    expected_files = read_files(watched_directory)
    with pytest.raises(UserError, match="--pseudo-labels" if command_name == "pseudo-labels" else "--out") as error:
        write_output(command_name, output_path)
    assert str(output_path) in str(error.value)
    assert read_files(watched_directory) == expected_files


@pytest.mark.parametrize("command_name", FILE_COMMANDS)
def test_invalid_output_file_is_rejected_and_no_file_changes(command_name, write_output, data_copy, tmp_path):
    _, suffix = FILE_COMMANDS[command_name]
    (tmp_path / f"directory{suffix}" / "model.safetensors").mkdir(parents=True)
    (tmp_path / f"link{suffix}").symlink_to(data_copy / "DF20-train_metadata.csv")
    (tmp_path / f"dangling{suffix}").symlink_to(tmp_path / "unmounted")
    invalid_paths = [
        write_file(tmp_path / f"user{suffix}", "id,label\n1,2\n"),
        *(tmp_path / f"{stem}{suffix}" for stem in ("directory", "link", "dangling", "x" * 250)),
        write_file(tmp_path / "notes.txt", "user content") / f"output{suffix}",
        data_copy / "DF20" / ".." / "DF20-train_metadata.csv",
        tmp_path / "output.onnx",
    ]
    for output_path in invalid_paths:
        assert_rejected(write_output, command_name, output_path, tmp_path)


@pytest.mark.parametrize("command_name", DIRECTORY_COMMANDS)
def test_invalid_output_directory_is_rejected_and_no_file_changes(command_name, write_output, data_copy, tmp_path):
    template, entry = DIRECTORY_COMMANDS[command_name]
    user_file = write_file(tmp_path / "notes.txt", "user content")
    invalid_paths = [user_file, user_file / "output", tmp_path / "output.html"]
    if entry:
        write_file(tmp_path / "occupied" / entry, '{"owner": "user"}')
        invalid_paths.append(tmp_path / "occupied")
    if "{data}" in template:
        (tmp_path / "link").symlink_to(data_copy / "DF20")
        invalid_paths += [data_copy, data_copy / "DF20", tmp_path / "link"]
    for output_path in invalid_paths:
        assert_rejected(write_output, command_name, output_path, tmp_path)


def test_output_replaces_only_a_previous_output_of_its_kind(write_output, tmp_path):
    paths = {name: tmp_path / f"{name}{suffix}" for name, (_, suffix) in FILE_COMMANDS.items() if name != "convert"}
    for name, path in paths.items():
        write_output(name, path)
        write_output(name, path)
    assert not list(tmp_path.glob("*.1.*"))
    for name, path in paths.items():
        for other_name, other_path in paths.items():
            is_same_kind = name == other_name or {name, other_name} == {"submission", "postprocess"}
            if path.suffix == other_path.suffix and not is_same_kind:
                assert_rejected(write_output, name, other_path, tmp_path)
    assert_rejected(write_output, "ensemble", tmp_path / "submission.npz", tmp_path)
    assert_rejected(write_output, "submission", tmp_path / "ensemble.csv", tmp_path)


@pytest.mark.parametrize("command_name", ["postprocess", "classification-table", "pseudo-labels", "split"])
def test_edited_table_is_renamed_and_not_overwritten(command_name, write_output, tmp_path):
    output_path = tmp_path / "table.csv"
    write_output(command_name, output_path)
    edited_text = output_path.read_text() + "edited\n"
    output_path.write_text(edited_text)
    write_output(command_name, output_path)
    assert (tmp_path / "table.1.csv").read_text() == edited_text


@pytest.mark.parametrize("suffix", [".png", ".npz", ".record.json", ".decision.json"])
def test_submission_does_not_overwrite_a_user_file_beside_it(suffix, write_output, tmp_path):
    write_file(tmp_path / f"result{suffix}", "{}")
    assert_rejected(write_output, "submission", tmp_path / "result.csv", tmp_path)


def test_user_files_and_run_files_are_not_overwritten(write_output, trained_run_pair, tmp_path):
    run = shutil.copytree(trained_run_pair[0], tmp_path / "run")
    save_scores(create_scores(np.eye(2)), tmp_path / "user_scores.npz")
    for name in ("image.png", "project/config.yaml", "weights.safetensors"):
        write_file(tmp_path / name, "user content")
    for command_name, output_path in [
        ("submission", tmp_path / "user_scores.csv"),
        ("submission", run / "val.csv"),
        ("postprocess", tmp_path / "image.csv"),
        ("ensemble", run / "val.npz"),
        ("export", tmp_path / "weights.safetensors"),
        ("train", tmp_path / "project"),
    ]:
        assert_rejected(write_output, command_name, output_path, tmp_path)
    with pytest.raises(UserError, match=r"--out|--pseudo-labels"):
        run_command("postprocess", run, "--out", tmp_path / "both.csv", "--pseudo-labels", tmp_path / "both.csv")


def test_previous_output_is_not_renamed_if_it_is_an_input(trained_run_pair, tmp_path):
    run = trained_run_pair[0]
    ensemble_path = tmp_path / "ensemble.npz"
    submission_path = tmp_path / "submission.csv"
    fungiclef.ensemble(trained_run_pair, out=ensemble_path)
    answers = fungiclef.decide(ensemble_path, rules="entropy", out=submission_path)
    (tmp_path / "link.npz").hardlink_to(ensemble_path)
    expected_files = read_files(tmp_path)
    with pytest.raises(UserError, match="--out"):
        fungiclef.ensemble([tmp_path / "link.npz", run], out=ensemble_path)
    with pytest.raises(UserError, match="--out"):
        fungiclef.decide(ensemble_path, decision=tmp_path / "submission.decision.json", out=submission_path)
    with pytest.raises(UserError, match="--pseudo-labels"):
        fungiclef.decide(ensemble_path, out=tmp_path / "new.csv", pseudo_labels=tmp_path / "x" / ".." / "new.csv")
    with pytest.raises(UserError, match="--out"):
        answers.save(run / "metrics.csv")
    assert read_files(tmp_path) == expected_files


def test_ensemble_with_other_logits_keeps_the_previous_file(trained_run_pair, tmp_path):
    previous = fungiclef.ensemble(trained_run_pair, weights=[1, 2], out=tmp_path / "mean.npz")
    fungiclef.ensemble(trained_run_pair, weights=[2, 1], out=tmp_path / "mean.npz")
    np.testing.assert_array_equal(Scores.load(tmp_path / "mean.1.npz").logits, previous.logits)


def test_training_and_import_reject_each_others_directory(write_output, trained_run, tmp_path):
    write_file(tmp_path / "imported" / "run.json", '{"settings": {}, "finished": true}')
    shutil.copy(trained_run / "val.npz", tmp_path / "imported")
    assert_rejected(write_output, "train", tmp_path / "imported", tmp_path)
    write_file(tmp_path / "paused" / "run.json", (trained_run / "run.json").read_text())
    assert_rejected(write_output, "import", tmp_path / "paused", tmp_path)


def test_sweep_directory_may_end_with_a_file_suffix(tmp_path):
    assert prepare_output_path(tmp_path / "overrides.train_table=a.csv", TRAINING_RUN).is_dir()


def test_outputs_do_not_change_how_the_data_directory_is_read(write_output, data_copy, tmp_path):
    root = tmp_path / "classes"
    for index, image_path in enumerate(sorted((data_copy / "DF20").iterdir())[:4]):
        class_directory = root / f"class{index % 2}"
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(image_path, class_directory / f"{index}.jpg")
    expected_table = Dataset(root).get_table("train")

    with pytest.raises(UserError, match="--out"):
        fungiclef.split(root, folds=2, out=root / "split.csv")
    write_output("classification-table", root / "test.csv")
    write_output("classification-table", root / "poisonous.csv")
    write_output("pseudo-labels", root / "train.csv")
    write_output("postprocess", root / "class0" / "0.csv")

    dataset = Dataset(root)
    assert (dataset.splits, dataset.table_paths, dataset.poison_list) == (["train"], {}, None)
    pd.testing.assert_frame_equal(dataset.get_table("train"), expected_table)


@pytest.mark.parametrize(("name", "score"), [("train.csv", "0.5"), ("labels.csv", "0.5"), ("upload.csv", "nan")])
def test_leaderboard_score_is_recorded_only_for_a_submission(name, score, tmp_path):
    text = "image_path\n1.jpg\n" if name == "labels.csv" else "ObservationId,ClassId\n1,2\n"
    with pytest.raises(UserError):
        run_command("submissions", "--record", write_file(tmp_path / name, text), score)
    assert [path.name for path in tmp_path.iterdir()] == [name]
