import json
import re

import pandas as pd
import pytest
import timm
import torch

from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.checkpoints.convert import CONVNEXT_VARIANTS
from fungiclef.data.annotations import read_annotations
from fungiclef.errors import UserError
from fungiclef.models.metaformer import MetaFormer
from models_support import to_published_metaformer_keys
from support import run_command, write_file

CLASS_LIST = "class_id,scientificName,poisonous\n2,C c,0\n0,A a,1\n1,B b,0\n"
# Not in sorted order, since the conversion must keep the order of the file.
VOCABULARIES = {"Habitat": ["lawn", "Bog woodland"], "countryCode": ["SE", "NA", "DK"], "Substrate": ["soil"]}


def convert_state_dict(state_dict, directory, *options):
    """Run the convert command and return the converted model."""
    weights_path = directory / "latest.pth"
    torch.save({"model": state_dict, "epoch": 63}, weights_path)
    class_list_path = write_file(directory / "classes.csv", CLASS_LIST)
    run_command("convert", weights_path, "--classes", class_list_path, "--out", directory / "out", *options)
    return Checkpoint.load(directory / "out").models[0]


def test_converted_metaformer_reproduces_the_logits(tmp_path):
    backbone = MetaFormer("metaformer_nano", 64, [4, 3, 1, 2]).eval()
    head = torch.nn.Linear(128, 3)
    state_dict = to_published_metaformer_keys(backbone.state_dict() | head.state_dict(prefix="head."))
    with pytest.raises(UserError, match="--vocabularies"):
        convert_state_dict(state_dict, tmp_path)

    vocabularies_path = write_file(tmp_path / "vocabularies.json", json.dumps(VOCABULARIES))
    model = convert_state_dict(state_dict, tmp_path, "--vocabularies", vocabularies_path)
    assert model.classes.names == ["A a", "B b", "C c"]
    assert model.classes.poisonous == [True, False, False]

    annotations = {
        "filename": ["a", "b", "c"],
        "month": [3, None, 6],
        "day": [31, None, None],
        "countryCode": ["DK", "NA", "XX"],
        "Substrate": ["soil", "", "Soil"],
        "Habitat": ["Bog woodland", "lawn", ""],
    }
    pd.DataFrame(annotations).to_csv(tmp_path / "table.csv", index=False)
    metadata = torch.from_numpy(model.metadata_encoder.encode(read_annotations(tmp_path / "table.csv")))
    winner_metadata = [
        [1, 0, 0, 1, *(0, 0, 1), 1, *(0, 1)],
        [-2, -2, -2, -2, *(0, 1, 0), 0, *(1, 0)],
        [0, -1, -2, -2, *(0, 0, 0), 1, *(0, 0)],
    ]
    images = torch.randn(3, 3, 64, 64)
    expected = head(backbone(images, torch.tensor(winner_metadata, dtype=torch.float32)))
    torch.testing.assert_close(model.network.predict(images, metadata)[0], expected)

    with pytest.raises(UserError, match="--out"):  # it exists
        convert_state_dict(state_dict, tmp_path, "--vocabularies", vocabularies_path)


def test_converted_convnext_reproduces_the_logits(tmp_path, monkeypatch):
    network = timm.create_model("test_convnext", num_classes=3).eval()
    monkeypatch.setitem(CONVNEXT_VARIANTS, (network.num_features, len(network.stages[2].blocks)), "test_convnext")
    substitutions = {
        r"^stem": "downsample_layers.0",
        r"stages.(.).downsample": r"downsample_layers.\1",
        r"blocks\.": "",
        "conv_dw": "dwconv",
        "mlp.fc": "pwconv",
        "head.norm": "norm",
        "head.fc": "head",
    }
    state_dict = {"genus_head.bias": torch.ones(5)}
    for name, tensor in network.state_dict().items():
        for pattern, replacement in substitutions.items():
            name = re.sub(pattern, replacement, name)
        state_dict[name] = tensor.normal_(std=0.2)

    with pytest.raises(UserError, match=r"latest\.pth.* 2 .*classes\.csv.* 3"):
        convert_state_dict(state_dict | {"head.weight": state_dict["head.weight"][:2]}, tmp_path)

    images = torch.randn(2, 3, 64, 64)
    logits, _ = convert_state_dict(state_dict, tmp_path).network.predict(images, torch.zeros(2, 0))
    torch.testing.assert_close(logits, network(images))
