import json

import pytest
import torch
from safetensors.torch import save_file

from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.errors import UserError
from fungiclef.models.serialization import open_tensor_file
from models_support import BACKBONE_OVERRIDES, create_inputs
from support import FIXTURE_DIRECTORY, create_tiny_model, get_warnings

FORMAT_1_CHECKPOINT = FIXTURE_DIRECTORY / "v1" / "model.safetensors"


def write_modified_checkpoint(path, train_settings=None, extra_tensors=None):
    with open_tensor_file(FORMAT_1_CHECKPOINT) as (header, tensors):
        header["models"][0]["config"]["train"].update(train_settings or {})
        save_file(tensors | (extra_tensors or {}), path, {"fungiclef": json.dumps(header)})
    return path


@pytest.mark.parametrize("backbone_override", BACKBONE_OVERRIDES)
def test_save_and_load_round_trip(backbone_override, tmp_path):
    model = create_tiny_model(backbone_override)
    Checkpoint.from_model(model).save(tmp_path / "a.safetensors")
    (loaded,) = Checkpoint.load(tmp_path / "a.safetensors").models
    assert loaded.config == model.config
    assert loaded.classes == model.classes
    assert loaded.metadata_encoder == model.metadata_encoder
    torch.testing.assert_close(loaded.network.predict(*create_inputs()), model.network.eval().predict(*create_inputs()))


def test_unsupported_training_settings_are_ignored_silently(tmp_path, caplog):
    train_settings = {"loss": "custom_loss", "custom_key": 1, "epochs": "many"}
    path = write_modified_checkpoint(tmp_path / "a.safetensors", train_settings=train_settings)
    expected_id = Checkpoint.load(FORMAT_1_CHECKPOINT).members[0].identity.id
    assert Checkpoint.load(path).members[0].identity.id == expected_id
    assert get_warnings(caplog) == []


def test_unexpected_tensor_is_reported_with_its_key(tmp_path):
    extra_tensors = {"0.custom_layer.weight": torch.zeros(1)}
    path = write_modified_checkpoint(tmp_path / "a.safetensors", extra_tensors=extra_tensors)
    with pytest.raises(UserError, match=r"a\.safetensors.*custom_layer\.weight"):
        Checkpoint.load(path)
