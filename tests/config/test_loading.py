"""YAML inheritance, overrides and validation errors."""

import pytest

from fungiclef.config.loading import CONFIG_DIRECTORY, format_overrides, load_config, parse_overrides
from fungiclef.config.schema import Config
from fungiclef.errors import UserError
from fungiclef.pipeline.recipe import load_recipe
from support import create_tiny_config, write_file


def test_config_merges_bases_and_overrides(tmp_path):
    write_file(tmp_path / "parent.yaml", "base: convnext_tiny_384\ntrain: {lr: 5e-5, epochs: 3}")
    child_path = write_file(tmp_path / "child.yaml", "base: parent\ntrain: {epochs: 4}")
    config = load_config(Config, child_path, ["data.image_size=64"])
    assert config.train.batch_size == 128
    assert config.train.lr == 5e-5
    assert config.train.epochs == 4
    assert config.data.image_size == 64


@pytest.mark.parametrize(
    ("override", "expected_pattern"),
    [
        ("train.epoch=1", r"train\.epoch\b.*train\.epochs"),
        ("trian.lr=1", r"trian\.lr.*train\.lr"),
        ("train.epochs=-3", r"train\.epochs.*-3"),
        ("train.lr", r"train\.lr.*section\.key=value"),
    ],
)
def test_invalid_override_error_names_the_key(override, expected_pattern):
    with pytest.raises(UserError, match=expected_pattern):
        create_tiny_config(override)


def test_duplicate_key_error_names_the_key_and_line(tmp_path):
    path = write_file(tmp_path / "a.yaml", "train: {epochs: 3}\ntrain: {lr: 1}")
    with pytest.raises(UserError, match=r"train.*line 2"):
        load_config(Config, path)


def test_formatted_overrides_round_trip():
    overrides = {"a.b": "runs/x: y, #1", "a.c": None, "a.d": ["p", 1e-5], "a.e": "no", "a.f": "12", "a.g": "rørhat"}
    assert parse_overrides(format_overrides(overrides)) == overrides


def test_inheritance_cycle_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"loop\.yaml.*base"):
        load_config(Config, write_file(tmp_path / "loop.yaml", "base: loop"))


@pytest.mark.parametrize("path", sorted(CONFIG_DIRECTORY.rglob("*.yaml")), ids=lambda path: path.stem)
def test_builtin_config_has_a_valid_backbone(path):
    import timm

    if path.parent.name == "recipes":
        _, members = load_recipe(path.stem)
        configs = [member.config for member in members]
    else:
        configs = [load_config(Config, path)]
    for backbone in (config.model.backbone for config in configs):
        assert backbone.startswith(("metaformer_", "hf-hub:")) or timm.get_pretrained_cfg(backbone).has_weights
