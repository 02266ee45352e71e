"""An untrusted checkpoint or model config cannot access local files."""

import json

import pytest
import timm

from fungiclef.checkpoints.anonymize import get_trusted_overrides
from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.errors import UserError
from inference_support import FORMAT_2_DIRECTORY, PRIVATE_DIRECTORY, copy_checkpoint
from support import create_tiny_model, write_file

CHECKPOINT_PATH = FORMAT_2_DIRECTORY / "model.safetensors"


@pytest.mark.parametrize("argument", ["checkpoint_path", "cache_dir", "pretrained_cfg_overlay", "act_layer"])
def test_checkpoints_and_configs_cannot_pass_paths_to_timm(argument, tmp_path, monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: pytest.fail("timm received the arguments"))
    path = str(write_file(tmp_path / "other.pth", ""))
    arguments = {argument: {"file": path} if argument.endswith("overlay") else path}
    checkpoint_path = copy_checkpoint(
        CHECKPOINT_PATH,
        tmp_path / "model.safetensors",
        lambda header: header["models"][0]["blueprint"].update(arguments=arguments),
    )
    with pytest.raises(UserError, match=argument):
        Checkpoint.load(checkpoint_path)

    vision_config = {"timm_model_name": "test_vit", "timm_model_kwargs": arguments}
    configs = {
        tmp_path / "timm" / "config.json": {"architecture": "test_vit", "model_args": arguments},
        tmp_path / "clip" / "open_clip_config.json": {"model_cfg": {"vision_cfg": vision_config}},
    }
    for config_path, config in configs.items():
        write_file(config_path, json.dumps(config))
        with pytest.raises(UserError, match=argument):
            create_tiny_model(f"model.backbone=local-dir:{config_path.parent}")


@pytest.mark.parametrize("architecture", ["hf-hub:owner/name", "local-dir:other", "test_vit.a/b", None])
def test_checkpoint_cannot_name_a_repository_or_omit_its_model_args(architecture, tmp_path, monkeypatch):
    def set_architecture(header):
        model = header["models"][0]
        model["blueprint"] = model["blueprint"] | {"architecture": architecture} if architecture else None

    monkeypatch.setattr(timm, "create_model", lambda *_, **__: pytest.fail("timm received the architecture"))
    with pytest.raises(UserError):
        Checkpoint.load(copy_checkpoint(CHECKPOINT_PATH, tmp_path / "model.safetensors", set_architecture))


def test_checkpoint_cannot_set_its_embedding_cache_directory(tmp_path):
    path = copy_checkpoint(
        CHECKPOINT_PATH,
        tmp_path / "model.safetensors",
        lambda header: header["models"][0].update(embedding_key=str(tmp_path / "other")),
    )
    assert Checkpoint.load(path).models[0].embedding_key == Checkpoint.load(CHECKPOINT_PATH).models[0].embedding_key


def test_checkpoint_outside_a_run_cannot_select_files_outside_the_data_directory(tmp_path):
    local_overrides = {"label": "genus/species", "test_table": "tables/test.csv"}
    overrides = local_overrides | {"test_photos": PRIVATE_DIRECTORY, "val_table": "../other.csv"}
    assert get_trusted_overrides(overrides, tmp_path / "model.safetensors") == local_overrides
    write_file(tmp_path / "run.json", "{}")
    assert get_trusted_overrides(overrides, tmp_path / "model.safetensors") == overrides
