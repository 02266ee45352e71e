import os
import sys
import zipfile
from email.message import Message
from importlib import metadata

import pandas as pd
from packaging.utils import canonicalize_name

import fungiclef
from fungiclef.data.dataset import Dataset
from fungiclef.inference import submission_2024
from inference_support import FORMAT_2_DIRECTORY
from support import PROJECT_ROOT, read_predictions, run_command, run_process

LARGE_PACKAGES = {"numpy", "pandas", "scipy", "scikit-learn", "opencv-python-headless", "timm", "pillow", "hf-xet"}


def list_top_level_names(archive_path):
    with zipfile.ZipFile(archive_path) as archive:
        return {name.split("/")[0] for name in archive.namelist()}


def test_script_reproduces_the_infer_command(trained_run, data_directory, test_table, tmp_path, monkeypatch):
    monkeypatch.setattr(submission_2024, "NOT_BUNDLED", submission_2024.NOT_BUNDLED | LARGE_PACKAGES)
    directory = tmp_path / "submission"
    run_command("export", "--ckpt", trained_run, "--edition", "2024", "--out", directory)
    bundled = list_top_level_names(directory / "packages.zip")
    assert {"fungiclef", "pydantic", "pydantic_core", "safetensors"} <= bundled
    assert "torch" not in bundled

    table = pd.read_csv(Dataset(data_directory).table_paths["test"], dtype=str, keep_default_na=False)
    table = table.rename(columns={"ObservationId": "observation_id", "filename": "image_path"})
    table.to_csv(directory / "FungiCLEF2024_TestMetadata.csv", index=False)
    archive_path = tmp_path / "private_testset.zip"
    with zipfile.ZipFile(archive_path, "w") as archive:
        for image_id, path in test_table[["image_id", "path"]].to_numpy():
            archive.write(path, f"private_testset/{image_id}")

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = run_process(sys.executable, "script.py", archive_path, cwd=directory, env=environment)
    assert process.returncode == 0, process.stderr
    # The scores and the submission record contain local paths.
    assert [path.name for path in directory.glob("submission*")] == ["submission.csv"]
    assert (directory / "submission.csv").read_text().startswith("observation_id,class_id\n")

    expected_path = tmp_path / "expected.csv"
    options = ["--set", f"test_photos={tmp_path}/private_testset", "--minutes", 110, "--out", expected_path]
    run_command("infer", "--ckpt", trained_run, "--data", directory, *options)
    assert read_predictions(directory / "submission.csv") == read_predictions(expected_path)
    assert read_predictions(expected_path).keys() == set(table["observation_id"])


def test_directory_has_no_gpl_package_and_no_local_path(trained_run, tmp_path, monkeypatch):
    assert "pillow-heif" in map(canonicalize_name, submission_2024._find_imported_packages())
    monkeypatch.setattr(submission_2024, "_find_imported_packages", lambda: {"pillow_heif", "filelock", "packaging"})
    get_metadata = metadata.metadata
    gpl_metadata = Message()
    gpl_metadata["License-Expression"] = "GPL-3.0-or-later"
    monkeypatch.setattr(metadata, "metadata", lambda name: gpl_metadata if name == "packaging" else get_metadata(name))

    directory = tmp_path / "upload"
    fungiclef.load(FORMAT_2_DIRECTORY).export(directory)
    fungiclef.load(trained_run).export(directory, edition="2024")
    bundled = {name.split("-")[0] for name in list_top_level_names(directory / "packages.zip")}
    assert bundled == {"fungiclef", "filelock"}
    assert [path.name for path in directory.glob("*.safetensors")] == ["model.safetensors"]
    assert (tmp_path / "upload.1.safetensors").exists()
    for path in directory.iterdir():
        assert str(trained_run.parent).encode() not in path.read_bytes()
        assert str(PROJECT_ROOT / "src").encode() not in path.read_bytes()
