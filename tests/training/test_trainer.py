import copy
from itertools import islice
from unittest.mock import Mock

import pytest
import torch

from fungiclef.runtime import Runtime
from fungiclef.training import trainer as trainer_module
from support import CPU_RUNTIME, METAFORMER_OVERRIDE, RESNET_OVERRIDE, assert_same_weights, get_warnings, train_run


def load_first_batch(trainer):
    return trainer.dataset[next(trainer.dataset.iter_specs(0, trainer.dataset.batch_size))]


def compute_first_step_gradients(trainer, micro_batch_size):
    for spec in trainer.dataset.iter_specs(0, micro_batch_size):
        trainer.forward_backward(trainer.dataset[spec])
        if spec.is_last:
            break
    return [parameter.grad for parameter in trainer.network.parameters()]


@pytest.mark.parametrize("overrides", [[], ["augment.mixup=1", "augment.cutmix=1"]])
def test_gradient_accumulation_equals_full_batch(overrides, create_trainer):
    actual = compute_first_step_gradients(create_trainer(*overrides), micro_batch_size=6)
    expected = compute_first_step_gradients(create_trainer(*overrides), micro_batch_size=16)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("backbone", [METAFORMER_OVERRIDE, "model.backbone=test_convnext"])
def test_gradient_checkpointing_preserves_gradients(backbone, create_trainer):
    overrides = (backbone, "model.drop_path=0.2")
    actual = compute_first_step_gradients(create_trainer(*overrides, "runtime.gradient_checkpointing=true"), 16)
    expected = compute_first_step_gradients(create_trainer(*overrides, "runtime.gradient_checkpointing=false"), 16)
    torch.testing.assert_close(actual, expected)


def test_train_step_consumes_micro_batches_of_one_step(create_trainer):
    trainer = create_trainer()
    batches = (trainer.dataset[spec] for spec in trainer.dataset.iter_specs(0, 6))
    trainer.train_step(batches)
    next_spec = next(batches).spec
    assert trainer.step == next_spec.step == 1
    assert next_spec.is_first


@pytest.mark.parametrize("batch_size", [5, 1])
def test_batch_norm_uses_running_stats_for_single_image(batch_size, create_trainer):
    trainer = create_trainer(RESNET_OVERRIDE, "model.method=res50plus", f"train.batch_size={batch_size}")
    batch_norms = [module for module in trainer.network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    specs = list(islice(trainer.dataset.iter_specs(0, 2), 4))
    assert any(len(spec.row_indices) == 1 for spec in specs)
    for spec in specs:
        trainer.forward_backward(trainer.dataset[spec])
        assert {batch_norm.training for batch_norm in batch_norms} == {len(spec.row_indices) > 1}
    assert all(parameter.grad.isfinite().all() for parameter in trainer.network.head.parameters())


@pytest.mark.parametrize(
    ("overrides", "expected_image_sizes", "expected_token_counts"),
    [
        (["data.image_size=224"], [128, 224], []),
        (["data.image_size=96"], [96, 96], []),
        (["data.image_size=160", METAFORMER_OVERRIDE], [160, 160], []),
        (["data.image_size=160", "model.backbone=test_vit"], [160, 160], [1 + 50, 1 + 100]),
    ],
)
def test_early_phase_reduces_image_size_or_drops_patches(
    overrides, expected_image_sizes, expected_token_counts, create_trainer
):
    trainer = create_trainer("train.early_share=0.5", "train.batch_size=2", *overrides)
    token_counts = []
    if expected_token_counts:
        last_block = trainer.network.backbone.network.blocks[-1]
        last_block.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].shape[1]))
    first_spec, *_, last_spec = trainer.dataset.iter_specs(0, 2)
    batches = [trainer.dataset[first_spec], trainer.dataset[last_spec]]
    for batch in batches:
        trainer.forward_backward(batch)
    assert [batch.images.shape[1] for batch in batches] == expected_image_sizes
    assert token_counts == expected_token_counts


def test_compile_failure_in_backward_falls_back_to_eager(data_directory, tmp_path, monkeypatch, caplog):
    def raise_compiler_error(_gradient):
        raise RuntimeError("last dimension must be contiguous")

    def compile_with_failing_backward(forward, **_options):
        def compiled_forward(*inputs):
            loss = forward(*inputs)
            loss.register_hook(raise_compiler_error)
            return loss

        return compiled_forward

    monkeypatch.setattr(torch, "compile", compile_with_failing_backward)
    runs = [
        train_run(data_directory, tmp_path / mode, RESNET_OVERRIDE, "train.epochs=1", f"runtime.compile={mode}")
        for mode in ("true", "false")
    ]
    assert any("last dimension must be contiguous" in message for message in get_warnings(caplog))
    assert_same_weights(*runs)


@pytest.mark.parametrize(
    ("total_steps", "can_compile", "expected_count"), [(10**5, True, 1), (100, True, 0), (10**5, False, 0)]
)
def test_auto_compile_requires_long_run_and_supported_gpu(
    total_steps, can_compile, expected_count, create_trainer, monkeypatch
):
    trainer = create_trainer("runtime.compile=auto")
    trainer.dataset.total_steps = total_steps
    trainer.compile = Mock()
    batch = load_first_batch(trainer)
    monkeypatch.setattr(Runtime, "can_compile", can_compile)
    monkeypatch.setattr(trainer_module, "time", Mock(monotonic=lambda: trainer.step))  # one second per step
    for step in range(40):
        trainer.step = step
        trainer._maybe_compile(batch)
    assert trainer.compile.call_count == expected_count


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_non_finite_loss_skips_step(dtype, create_trainer):
    runtime = Runtime(CPU_RUNTIME.device, dtype)
    trainer = create_trainer(METAFORMER_OVERRIDE, "train.ema=0.9", "train.batch_size=4", runtime=runtime)
    batch = load_first_batch(trainer)

    def copy_float_tensors():
        tensors = [*trainer.network.state_dict().values(), *trainer.ema_network.state_dict().values()]
        return copy.deepcopy([tensor for tensor in tensors if tensor.is_floating_point()])

    initial_tensors = copy_float_tensors()
    trainer.train_step([batch._replace(images=batch.images * torch.nan)])
    torch.testing.assert_close(copy_float_tensors(), initial_tensors, atol=0, rtol=0)
    assert trainer.epoch_stats.tolist() == [0, 0, 1]

    while trainer.step < 9 and trainer.epoch_stats[1] == 0:  # fp16 skips steps until its scale is low enough
        trainer.train_step([batch])
    final_tensors = copy_float_tensors()
    assert not torch.equal(final_tensors[0], initial_tensors[0])
    assert all(tensor.isfinite().all() for tensor in final_tensors)


def test_ema_interpolates_toward_weights(create_trainer):
    trainer = create_trainer(RESNET_OVERRIDE, "train.ema=0.75", "train.epochs=1000")
    initial_weight = trainer.network.head.weight.detach().clone()
    trainer.step = 1000  # past the warmup of the decay
    trainer.train_step([load_first_batch(trainer)])
    weight = trainer.network.head.weight
    assert not torch.equal(weight, initial_weight)
    torch.testing.assert_close(trainer.eval_network.head.weight, torch.lerp(initial_weight, weight, 0.25))


def test_state_dict_round_trip_uses_stored_keys(create_trainer):
    trainer = create_trainer("train.ema=0.9")
    trainer.train_step([load_first_batch(trainer)])
    state = trainer.state_dict()
    expected_prefixes = {"step", "history", "scaler", "tally", "network", "average", "loss", "optimiser"}
    assert {key.partition(".")[0] for key in state} == expected_prefixes
    assert {"loss.counts", "optimiser.head.weight/exp_avg"} <= state.keys()

    restored_trainer = create_trainer("train.ema=0.9")
    restored_trainer.load_state_dict(state)
    torch.testing.assert_close(restored_trainer.state_dict(), state, atol=0, rtol=0)
