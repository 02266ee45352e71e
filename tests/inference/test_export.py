import shutil

import fungiclef
from fungiclef.checkpoints.checkpoint import Checkpoint
from inference_support import FORMAT_2_DIRECTORY, PRIVATE_DIRECTORY, copy_checkpoint


def test_export_of_format_2_has_no_paths_and_keeps_predictions_and_identity(tmp_path):
    local_overrides = {"name": "genus/species", "test_photos": "images/test"}

    def add_paths(header):
        config = header["models"][0]["config"]
        config["model"] |= {name: f"{PRIVATE_DIRECTORY}/{name}" for name in ("weights", "init")}
        config["model"]["backbone"] = f"local-dir:{PRIVATE_DIRECTORY}/backbone"
        config["data"] |= {
            "extra": r"C:\Users\jane doe\extra",
            "corrected": "../../jane doe/corrections.csv",
            "pseudo_labels": "~jane/labels.csv",
            "overrides": {"val_table": f"{PRIVATE_DIRECTORY}/v.csv"} | local_overrides,
        }
        header["decision"]["notes"].append(f"weights: {PRIVATE_DIRECTORY}/val.npz 1.00")
        for identity in (header["members"][0]["identity"], header["decision"]["models"][0]):
            identity["name"] = f"{PRIVATE_DIRECTORY}/probe"

    def add_image_paths(reference):
        reference["paths"] = [f"{PRIVATE_DIRECTORY}/{image_id}" for image_id in reference["photos"]]
        reference["photos"] = [f"extra/{path}" for path in reference["paths"]]

    source = tmp_path / "source.safetensors"
    copy_checkpoint(FORMAT_2_DIRECTORY / "model.safetensors", source, add_paths, add_image_paths)
    original = fungiclef.load(source)
    export_path = original.export(tmp_path / "export")
    assert b"jane" not in export_path.read_bytes()

    exported = fungiclef.load(export_path)
    image_path = FORMAT_2_DIRECTORY / "photo.jpg"
    assert exported.predict(image_path).equals(original.predict(image_path))
    original_member = original.checkpoint.members[0]
    exported_member = exported.checkpoint.members[0]
    assert exported_member.identity.id == original_member.identity.id
    assert exported_member.identity.settings == original_member.identity.settings
    assert exported_member.config.data.overrides == local_overrides


def test_export_makes_overrides_relative_to_the_data_directory(trained_run, data_directory, tmp_path):
    def add_override(header):
        header["models"][0]["config"]["data"]["overrides"] = {"test_table": f"{data_directory}/tables/other.csv"}

    run_directory = shutil.copytree(trained_run, tmp_path / "run")
    copy_checkpoint(trained_run / "model.safetensors", run_directory / "model.safetensors", add_override)
    export_path = fungiclef.load(run_directory).export(tmp_path / "export")
    assert str(data_directory.parent).encode() not in export_path.read_bytes()
    assert Checkpoint.load(export_path).models[0].config.data.overrides == {"test_table": "tables/other.csv"}


def test_previous_export_is_kept_only_if_it_differs(tmp_path):
    predictor = fungiclef.load(FORMAT_2_DIRECTORY)
    for _ in range(2):
        predictor.export(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 1
    other_decision = predictor.checkpoint.decision.with_reject_fraction(0.5)
    fungiclef.load(FORMAT_2_DIRECTORY, decision=other_decision).export(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
