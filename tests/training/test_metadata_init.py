import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fungiclef
from fungiclef.api.train import resolve_config
from fungiclef.class_index import Classes
from fungiclef.data.annotations import create_annotation_table
from fungiclef.data.metadata import MetadataEncoder
from fungiclef.models.model import create_model
from fungiclef.models.serialization import save_tensor_file
from fungiclef.scores import Scores
from fungiclef.training.metadata_init import init_metadata_layers, restore_metadata_encoder
from fungiclef.training.run_directory import RunDirectory

NUM_CLASSES = 4
TINY_MODEL = {"model.backbone": "test_convnext", "model.pretrained": False, "data.image_size": 32}


def sample_metadata(labels, informative_field, seed):
    """Return Danish metadata in which only `informative_field` depends on `labels`."""
    rng = np.random.default_rng(seed)
    codes = {
        field: labels if field == informative_field else rng.permutation(labels) for field in ("habitat", "location")
    }
    return {
        "habitat": [f"habitat {code}" for code in codes["habitat"]],
        "latitude": 55 + 0.3 * codes["location"] + rng.normal(0, 0.03, len(labels)),
        "longitude": rng.normal(10, 0.1, len(labels)),
    }


def create_table(informative_field, seed):
    labels = np.arange(120) % NUM_CLASSES
    table = create_annotation_table([str(index) for index in range(len(labels))])
    return table.assign(label=labels, group=table.index, **sample_metadata(labels, informative_field, seed))


def create_tiny_model(encoder, backbone="test_convnext"):
    config = resolve_config("finetune_cpu", TINY_MODEL | {"model.backbone": backbone})
    return create_model(config, Classes(list(range(NUM_CLASSES)), [""] * NUM_CLASSES, []), encoder)


def compute_metadata_logits(informative_field):
    torch.manual_seed(0)
    train_table = create_table(informative_field, seed=0)
    model = create_tiny_model(MetadataEncoder.fit(train_table))
    init_metadata_layers(model, train_table)
    features = model.metadata_encoder.encode(create_table(informative_field, seed=1))
    return model.network.metadata_head(torch.tensor(features)).detach().numpy()


@pytest.mark.parametrize("field", ["habitat", "location"])
def test_informative_metadata_predicts_the_class(field):
    predictions = compute_metadata_logits(field).argmax(1)
    assert (predictions == np.arange(120) % NUM_CLASSES).mean() > 0.97


def test_random_metadata_adds_nothing_to_the_logits():
    assert not compute_metadata_logits(None).any()


@pytest.mark.parametrize("backbone", ["test_convnext", "metaformer_nano"])
@pytest.mark.parametrize("has_scales", [False, True])
def test_paused_run_keeps_its_location_encoding(tmp_path, backbone, has_scales):
    encoder = MetadataEncoder.fit(create_table(None, seed=0))
    paused_encoder = encoder if has_scales else encoder.without_location_scales()
    run_directory = RunDirectory(tmp_path)
    save_tensor_file(run_directory.resume_path, create_tiny_model(paused_encoder, backbone).network.state_dict(), {})
    assert restore_metadata_encoder(encoder, run_directory) == paused_encoder


def test_warm_started_metaformer_has_a_metadata_head_and_constant_tokens():
    table = create_table("habitat", seed=0)
    model = create_tiny_model(MetadataEncoder.fit(table), "metaformer_nano")
    init_metadata_layers(model, table)
    features = torch.tensor(model.metadata_encoder.encode(table[:NUM_CLASSES]))
    logits, embeddings = model.network.eval().predict(torch.zeros(NUM_CLASSES, 3, 32, 32), features)
    assert logits.argmax(1).tolist() == list(range(NUM_CLASSES))
    torch.testing.assert_close(embeddings[0], embeddings[1])


def test_short_fine_tuning_uses_a_custom_column(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.arange(96) % NUM_CLASSES
    for index in range(len(labels)):
        Image.fromarray(rng.integers(120, 136, (32, 32, 3), np.uint8)).save(tmp_path / f"{index}.png")
    table = pd.DataFrame({"image": [f"{index}.png" for index in range(len(labels))], "label": labels})
    table.assign(Elevation=100 * labels).to_csv(tmp_path / "train.csv", index=False)
    overrides = TINY_MODEL | {"train.epochs": 1, "data.metadata_columns": ["Elevation"]}

    fungiclef.train("finetune_cpu", data=tmp_path / "train.csv", out=tmp_path / "run", overrides=overrides)

    scores = Scores.load(tmp_path / "run" / "val.npz")
    assert (scores.logits.argmax(1) == scores.labels).mean() > 0.9
    assert scores.metadata["elevation"].tolist() == [str(100 * label) for label in scores.labels]
