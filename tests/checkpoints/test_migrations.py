import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from fungiclef.checkpoints.checkpoint import Checkpoint, EnsembleMember
from fungiclef.errors import UserError
from fungiclef.models.serialization import open_tensor_file
from support import FIXTURE_DIRECTORY, write_file

FORMAT_1_CHECKPOINT = FIXTURE_DIRECTORY / "v1" / "model.safetensors"


def write_format_1_probe(path):
    """Write the format 1 sample with a probe head that has prototypes and a kNN head, but no linear head."""
    with open_tensor_file(FORMAT_1_CHECKPOINT) as (header, tensors):
        num_classes, num_features = tensors["0.head.weight"].shape
    header["models"][0]["config"]["probe"]["heads"] = ["prototypes", "neighbours"]
    head = {
        "blend": torch.tensor([3.0, 2.0, 0.0]),
        "centre": torch.zeros(num_features),
        "whitening": torch.eye(num_features),
        "prototypes": torch.eye(num_classes, num_features),
        "exemplars": torch.eye(num_classes, num_features).half(),
        "exemplar_classes": torch.arange(num_classes),
        "linear": torch.zeros(0),
    }
    tensors = {key: tensor for key, tensor in tensors.items() if key.startswith("0.backbone.")}
    tensors |= {f"0.head.{key}": tensor for key, tensor in head.items()}
    save_file(tensors, path, {"fungiclef": json.dumps(header)})
    return path


def test_format_1_probe_loads_with_the_id_of_its_migrated_weights(tmp_path):
    (member,) = Checkpoint.load(write_format_1_probe(tmp_path / "probe.safetensors")).members
    heads = member.models[0].network.head.heads
    assert {name: head.weight.item() for name, head in heads.items()} == {"prototypes": 3, "neighbours": 2}
    assert member.identity.name == "probe"
    assert member.identity.id == EnsembleMember.from_models(member.models, "probe").identity.id


def test_format_1_finished_flag_is_read_from_the_run_record(tmp_path):
    shutil.copy(FORMAT_1_CHECKPOINT, tmp_path)
    write_file(tmp_path / "run.json", json.dumps({"finished": False}))
    with pytest.raises(UserError, match="--unfinished"):
        Checkpoint.load(tmp_path)
    assert not Checkpoint.load(tmp_path, allow_unfinished=True).members[0].identity.finished
