"""Methods and losses from a user's file. `examples/arcface.py` has a head whose layout the package does not know."""

import shutil
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fungiclef
from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.class_index import Classes
from fungiclef.config import plugins
from fungiclef.data.metadata import MetadataEncoder
from fungiclef.errors import UserError
from fungiclef.inference import submission_2024
from fungiclef.models.methods import METHODS
from fungiclef.models.model import create_model
from fungiclef.pipeline.stages import Stage
from fungiclef.training.losses import LOSSES
from fungiclef.training.trainer import Trainer
from support import (
    PROJECT_ROOT,
    build_train_arguments,
    create_tiny_config,
    create_tiny_model,
    infer_scores,
    load_weights,
    run_command,
    run_process,
    train_run,
    write_file,
)

EXAMPLE_PATH = PROJECT_ROOT / "examples" / "arcface.py"
FINETUNE_OVERRIDES = ("train.warm_start=true", "train.prototype_blend=0.5", "data.unknown_share=0.2")


def unregister_plugins():
    for setting, name in plugins._source_files:
        del {"model.method": METHODS, "train.loss": LOSSES}[setting][name]
    plugins._source_files.clear()


@pytest.fixture(autouse=True)
def isolated_registries(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    unregister_plugins()
    yield
    unregister_plugins()


@pytest.fixture(scope="module")
def plugin_path(tmp_path_factory):
    return shutil.copy(EXAMPLE_PATH, tmp_path_factory.mktemp("plugin") / "ideas.py")


@pytest.fixture(scope="module")
def arcface_run(plugin_path, data_directory, tmp_path_factory):
    run = tmp_path_factory.mktemp("arcface")
    return train_run(data_directory, run, "--plugin", plugin_path, "model.method=arcface", *FINETUNE_OVERRIDES)


def test_custom_head_is_warm_started(plugin_path, data_directory, tmp_path):
    def compute_initial_accuracy(name, *overrides):
        run = train_run(data_directory, tmp_path / name, "train.lr=1e-9", "train.epochs=1", *overrides)
        return fungiclef.Run(run).metrics["top1"][0]

    arcface = ("--plugin", plugin_path, "model.method=arcface")
    accuracy = compute_initial_accuracy("warm", *arcface, "train.warm_start=true")
    assert accuracy > compute_initial_accuracy("cold", *arcface) + 0.15
    assert accuracy >= compute_initial_accuracy("linear", "train.warm_start=true") - 0.15


def test_custom_head_predicts_withheld_classes_and_exports(arcface_run, plugin_path, data_directory, tmp_path):
    options = ("--plugin", plugin_path, "--tta", "centre")
    scores = infer_scores(arcface_run, data_directory, tmp_path / "run.csv", *options)
    withheld_indices = np.flatnonzero(fungiclef.Run(arcface_run).held_out.class_counts == 0)
    assert len(withheld_indices)
    assert np.isin(scores.logits.argmax(1), withheld_indices).any()

    run_command("export", "--ckpt", arcface_run, "--out", tmp_path / "export", "--plugin", plugin_path)
    exported = infer_scores(tmp_path / "export", data_directory, tmp_path / "export.csv", *options)
    np.testing.assert_array_equal(exported.logits, scores.logits)
    assert str(plugin_path.parent).encode() not in (tmp_path / "export" / "model.safetensors").read_bytes()


@pytest.mark.parametrize("method", ["plain", "arcface"])
@torch.no_grad()
def test_adjustments_after_training_are_exact_and_saved(method, plugin_path, tmp_path):
    plugins.load_plugin(plugin_path)
    model = create_tiny_model(f"model.method={method}")
    network = model.network.eval()
    images, metadata = torch.randn(3, 3, 32, 32), torch.randn(3, 6)
    logits, embeddings = network.infer(images, metadata)
    metadata_logits = network.metadata_head(metadata)
    weight, bias = torch.randn(5, embeddings.shape[1]), torch.randn(5)
    linear_logits = F.linear(embeddings, weight, bias)

    network.blend_logits(weight, bias, 0.25)
    network.add_to_logits(torch.tensor([2]), weight[:1], bias[:1])
    expected = 0.75 * (logits - metadata_logits) + 0.25 * linear_logits + metadata_logits
    expected[:, 2] += linear_logits[:, 0]
    Checkpoint.from_model(model).save(tmp_path / "model.safetensors")
    actual, _ = Checkpoint.load(tmp_path).models[0].network.infer(images, metadata)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_method_gets_the_taxonomy(plugin_path):
    plugins.load_plugin(plugin_path)
    classes = Classes([3, 1, 2], ["Amanita muscaria", "Boletus edulis", "Amanita virosa"], [1, 1, 1])
    network = create_model(create_tiny_config("model.method=arcface"), classes, MetadataEncoder({})).network
    assert network.class_table["class_id"].tolist() == [3, 1, 2]
    assert network.genus_indices.tolist() == [0, 1, 0]


def test_second_round_inherits_the_custom_head(arcface_run, plugin_path, data_directory, tmp_path):
    overrides = ("model.method=arcface", f"model.init={arcface_run}", "train.lr=1e-9", "train.epochs=1")
    weights = load_weights(train_run(data_directory, tmp_path, "--plugin", plugin_path, *overrides))
    torch.testing.assert_close(weights["0.head.centers"], load_weights(arcface_run)["0.head.centers"])
    assert "0.logit_adapter.weight" not in weights


def test_checkpoint_names_its_missing_or_changed_plugin(arcface_run):
    with pytest.raises(UserError, match=r"model\.method=arcface.*--plugin ideas\.py"):
        fungiclef.load(arcface_run)
    assert "arcface" not in METHODS

    fungiclef.register_method("arcface")(type("Changed", (fungiclef.Classifier,), {}))
    with pytest.raises(UserError, match=r"model\.method=arcface.*head\.centers"):
        fungiclef.load(arcface_run)


def test_checkpoint_with_only_a_custom_loss_loads_without_the_plugin(data_directory, tmp_path):
    received = {}

    @fungiclef.register_loss("scaled")
    def scaled_loss(logits, labels, class_counts, config):
        return 2 * F.cross_entropy(logits, labels, reduction="none")

    @fungiclef.register_method("small_logits")
    class SmallLogits(fungiclef.Classifier):
        defaults = {"terms": [], "mode": "", "penalty": 0}

        def loss(self, images, metadata, criterion):
            received.update(self.options)
            logits, _ = self.predict(images, metadata)
            return criterion(logits) + self.options["penalty"] * logits.square().mean()

    options = "model.method_options={terms: [1, {a: null}], mode: a/b, penalty: 1e-2}"
    overrides = ("model.method=small_logits", "train.loss=scaled", options, *FINETUNE_OVERRIDES)
    run = train_run(data_directory, tmp_path / "run", *overrides)
    assert [received[name] for name in ("terms", "mode", "penalty")] == [[1, {"a": None}], "a/b", 0.01]
    expected = fungiclef.load(run).score(data_directory).logits

    unregister_plugins()
    fungiclef.load(run).export(tmp_path / "export")
    np.testing.assert_array_equal(fungiclef.load(tmp_path / "export").score(data_directory).logits, expected)
    assert Checkpoint.load(tmp_path / "export").models[0].config.model.method_options["mode"] == "a/b"


@pytest.mark.parametrize("hook", ["build", "embed", "predict", "normalize", "train"])
def test_overriding_any_other_hook_requires_the_plugin(hook):
    assert not type("Method", (fungiclef.Classifier,), {hook: lambda self: None}).overrides_only_loss()


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"predict": lambda self, images, metadata: self.head(self.embed(images, metadata))}, "`predict`"),
        ({"loss": lambda self, images, metadata, criterion: self.predict(images, metadata)[0].sum(1)}, "`loss`"),
        ({"loss": lambda self, images, metadata, criterion: torch.zeros(())}, "model.method=broken"),
        ({"supports_prototypes": False}, "train.warm_start"),
        ({"predict": lambda self, images, metadata: (torch.zeros(3, 6), torch.zeros(3, 1))}, "train.warm_start"),
    ],
)
def test_invalid_method_is_rejected_before_training(members, expected, data_directory, tmp_path, monkeypatch):
    monkeypatch.delattr(Trainer, "train")
    fungiclef.register_method("broken")(type("Broken", (fungiclef.Classifier,), members))
    with pytest.raises(UserError, match=expected):
        train_run(data_directory, tmp_path, "model.method=broken", "train.warm_start=true")


def test_reduced_loss_is_rejected_before_training(data_directory, tmp_path, monkeypatch):
    monkeypatch.delattr(Trainer, "train")
    fungiclef.register_loss("reduced")(lambda logits, labels, *_: F.cross_entropy(logits, labels))
    with pytest.raises(UserError, match=r"train\.loss=reduced"):
        train_run(data_directory, tmp_path, "train.loss=reduced")


def test_registration_replaces_a_plugin_but_not_a_built_in():
    first, second = (type(name, (fungiclef.Classifier,), {}) for name in ("First", "Second"))
    fungiclef.register_method("mine")(first)
    fungiclef.register_method("mine")(second)
    assert type(create_tiny_model("model.method=mine").network) is second
    with pytest.raises(UserError, match=r"model\.method=maxent"):
        fungiclef.register_method("maxent")(first)
    with pytest.raises(UserError, match="register_method"):
        fungiclef.register_method(first)
    with pytest.raises(UserError, match="Classifier"):
        fungiclef.register_method("layer")(torch.nn.Linear)


@pytest.mark.parametrize("arguments", [("--plugin", "missing.py"), ("model.method=arcface",)])
def test_missing_plugin_is_an_error_that_names_the_option(arguments, data_directory, tmp_path):
    with pytest.raises(UserError, match="--plugin"):
        train_run(data_directory, tmp_path, *arguments)


def test_other_processes_receive_the_plugin_file(plugin_path):
    plugins.load_plugin(plugin_path)
    assert Stage(command="train", subject="a", action=list).command_arguments == [f"--plugin={plugin_path}"]
    assert list(submission_2024._list_plugins().values()) == [plugin_path]
    assert plugins.are_plugins_importable()

    fungiclef.register_method("cell")(type("Cell", (fungiclef.Classifier,), {"__module__": "__main__"}))
    assert not plugins.are_plugins_importable()


SCRIPT = """
import torch

import fungiclef
from fungiclef.cli import execute

@fungiclef.register_method("unused")
class Unused(fungiclef.Classifier):
    def build(self):
        super().build()
        self.spare = torch.nn.Linear(1, 1)

execute({arguments} + ["--out", "{directory}/run", "model.method=arcface"])
try:
    execute({arguments} + ["--out", "{directory}/unused", "model.method=unused"])
except fungiclef.UserError as error:
    print(error)
"""


def test_plugin_cross_validates_under_torchrun(plugin_path, data_directory, tmp_path):
    overrides = ("--plugin", str(plugin_path), "--cv", "data.folds=3", "train.epochs=1", *FINETUNE_OVERRIDES)
    arguments = build_train_arguments(data_directory, tmp_path, *overrides)
    del arguments[arguments.index("--out") : arguments.index("--out") + 2]
    script = write_file(tmp_path / "script.py", SCRIPT.format(arguments=arguments, directory=tmp_path))
    result = run_process(sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", script)
    assert result.returncode == 0, result.stderr
    assert set(fungiclef.Run(tmp_path / "run").held_out.folds) == {0, 1, 2}
    assert "spare.weight" in result.stdout
    assert not list((tmp_path / "unused").rglob("*.safetensors"))
