import argparse
import os
import sys
import types

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.errors import UserError
from fungiclef.models.weights import read_state_dict
from models_support import (
    CONVNEXT_OVERRIDE,
    VIT_OVERRIDE,
    add_prefix,
    create_backbone_network,
    randomize_tensors,
    to_published_metaformer_keys,
)
from support import METAFORMER_OVERRIDE, RESNET_OVERRIDE, create_tiny_model, write_file


def create_published_metaformer_weights(*overrides):
    """Return random weights under the authors' keys, with the head and the metadata layers of another task."""
    state_dict = randomize_tensors(create_backbone_network(METAFORMER_OVERRIDE, *overrides).state_dict())
    task_specific_tensors = {name: torch.zeros(7, 3) for name in ("head.weight", "meta_1_head_1.0.weight")}
    return to_published_metaformer_keys(state_dict) | task_specific_tensors


@pytest.mark.parametrize("backbone_override", [RESNET_OVERRIDE, VIT_OVERRIDE, METAFORMER_OVERRIDE])
def test_weights_load_from_prefixed_and_nested_state_dicts(backbone_override, tmp_path):
    state_dict = randomize_tensors(create_backbone_network(backbone_override).state_dict())
    expected = {name: tensor for name, tensor in state_dict.items() if ".metadata." not in name}
    classifier = {"head.weight": torch.ones(9, 2)}
    training_args = argparse.Namespace(out=tmp_path, best=np.float64(1))
    file_contents = [
        add_prefix(expected | classifier, "module._orig_mod."),
        {name.replace(".0.", ".0._orig_mod."): tensor for name, tensor in expected.items()},
        {
            "state_dict": add_prefix(expected, "model.encoder.") | add_prefix(classifier, "model."),
            "args": training_args,
        },
        {"ema": randomize_tensors(expected), "model": expected},
        {"epoch": 3, "net_state": expected},
    ]
    weights_path = tmp_path / "weights.pth"
    for content in file_contents:
        torch.save(content, weights_path)
        loaded = create_backbone_network(backbone_override, f"model.weights={weights_path}").state_dict()
        torch.testing.assert_close({name: loaded[name] for name in expected}, expected)


@pytest.mark.parametrize("backbone_override", [CONVNEXT_OVERRIDE, VIT_OVERRIDE, METAFORMER_OVERRIDE])
def test_run_directory_loads_as_weights_at_another_image_size(backbone_override, tmp_path):
    model = create_tiny_model(backbone_override)
    expected = randomize_tensors(model.network.backbone.network.state_dict())
    model.network.backbone.network.load_state_dict(expected)
    Checkpoint.from_model(model).save(tmp_path / "model.safetensors")

    loaded = create_backbone_network(backbone_override, f"model.weights={tmp_path}", "data.image_size=64").state_dict()
    for name, tensor in expected.items():
        if not any(substring in name for substring in (".metadata.", "pos_embed", "bias_table")):
            assert torch.equal(loaded[name], tensor), name


def test_weights_of_another_architecture_are_rejected(tmp_path):
    state_dict = create_backbone_network(VIT_OVERRIDE).state_dict()
    contents_by_reported_key = {
        "norm.bias": {name: tensor for name, tensor in state_dict.items() if name != "norm.bias"},
        "blocks.6.norm1.bias": state_dict | {"blocks.6.norm1.bias": torch.ones(64)},
        "blocks.0": create_backbone_network(RESNET_OVERRIDE).state_dict(),
    }
    weights_path = tmp_path / "weights.safetensors"
    for reported_key, content in contents_by_reported_key.items():
        save_file(add_prefix(content, "module."), weights_path)
        with pytest.raises(UserError, match=f"{reported_key}.*model.backbone"):
            create_tiny_model(VIT_OVERRIDE, f"model.weights={weights_path}")


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_truncated_file_is_reported_as_truncated(save, tmp_path):
    path = tmp_path / "weights.bin"
    state_dict = {"a": torch.ones(500)}
    save(state_dict, path)
    torch.testing.assert_close(read_state_dict(path), state_dict)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"weights\.bin.*truncated"):
        read_state_dict(path)


def test_html_page_is_reported_with_its_size(tmp_path):
    with pytest.raises(UserError, match=r"weights\.bin.*15 bytes"):
        read_state_dict(write_file(tmp_path / "weights.bin", "<!DOCTYPE html>"))


def test_pickled_module_is_reported_with_its_class(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "weights.bin")
    with pytest.raises(UserError, match=r"torch\.nn\.modules\.linear\.Linear.*state_dict"):
        read_state_dict(tmp_path / "weights.bin")


def test_weights_file_cannot_execute_code(tmp_path):
    marker_path = tmp_path / "marker"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    weights_path = tmp_path / "weights.pth"
    torch.save({"model": DirectoryCreator()}, weights_path)
    with pytest.raises(UserError, match="mkdir"):
        read_state_dict(weights_path)
    with pytest.raises(UserError, match=r"model\.weights="):
        Checkpoint.load(weights_path)
    assert not marker_path.exists()


@pytest.mark.parametrize("key", ["model", "state_dict_ema"])
def test_published_metaformer_loads_at_another_image_size(key, tmp_path, monkeypatch):
    published = create_published_metaformer_weights("data.image_size=64")
    # The authors' files contain a yacs config, and must load without yacs.
    yacs = types.ModuleType("yacs.config")
    yacs.CfgNode = type("CfgNode", (dict,), {"__module__": "yacs.config"})
    config = yacs.CfgNode(MODEL=yacs.CfgNode(NAME="MetaFG"))
    config.__dict__.update({"__immutable__": True, "__deprecated_keys__": set(), "__renamed_keys__": {}})
    weights_path = tmp_path / "weights.pth"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "yacs", yacs)
        patch.setitem(sys.modules, "yacs.config", yacs)
        torch.save({key: published, "config": config, "epoch": 3}, weights_path)

    network = create_backbone_network(METAFORMER_OVERRIDE, "data.image_size=96", f"model.weights={weights_path}")
    resized_table = network.stage3.blocks[0].bias_table
    original_table = published["stage_3.0.attn.relative_position_bias_table"]
    assert resized_table.shape == (122, 8)
    assert torch.equal(resized_table[0], original_table[0])
    torch.testing.assert_close(resized_table[1:].view(11, 11, 8)[5, 5], original_table[1:].view(7, 7, 8)[3, 3])
    assert torch.equal(network.stage2[0].gate.fc1.weight, published["stage_2.0._se_reduce.weight"])


def test_published_metaformer_with_missing_and_unexpected_keys_is_rejected(tmp_path):
    published = create_published_metaformer_weights()
    published["extra_tensor"] = published.pop("bn1.bias")
    torch.save(published, tmp_path / "weights.pth")
    with pytest.raises(UserError, match=r"stem\.layers\.2\.norm\.bias.*extra_tensor"):
        create_tiny_model(METAFORMER_OVERRIDE, f"model.weights={tmp_path}/weights.pth")
