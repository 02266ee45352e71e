import pytest
import torch

from fungiclef.errors import UserError
from fungiclef.training.run_directory import RunDirectory
from fungiclef.training.trainer import Trainer
from support import RESNET_OVERRIDE, load_weights, train_run


def test_warm_start_improves_initial_accuracy(data_directory, tmp_path):
    def compute_initial_accuracy(warm_start):
        overrides = ("train.lr=1e-9", "train.epochs=1", f"train.warm_start={warm_start}")
        run = train_run(data_directory, tmp_path / warm_start, *overrides)
        return RunDirectory(run).read_metrics()["top1"][0]

    assert compute_initial_accuracy("true") > compute_initial_accuracy("false") + 0.15


def test_prototype_blend_interpolates_only_the_head(data_directory, tmp_path):
    def train_with_blend(fraction):
        overrides = ("train.epochs=1", "train.ema=0.9", f"train.prototype_blend={fraction}")
        return load_weights(train_run(data_directory, tmp_path / str(fraction), *overrides))

    trained, blended, prototypes = map(train_with_blend, (0, 0.25, 1))
    assert not torch.allclose(trained["0.head.weight"], prototypes["0.head.weight"], atol=0.01)
    assert torch.equal(trained["0.backbone.network.stem.0.weight"], blended["0.backbone.network.stem.0.weight"])
    expected = torch.lerp(trained["0.head.weight"], prototypes["0.head.weight"], 0.25)
    torch.testing.assert_close(blended["0.head.weight"], expected)


def test_prototype_blend_rejects_unsupported_method_before_training(data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", lambda *_: pytest.fail("Training started."))
    with pytest.raises(UserError, match=r"train\.prototype_blend.*mpncov"):
        train_run(data_directory, tmp_path, RESNET_OVERRIDE, "model.method=mpncov", "train.prototype_blend=0.5")
