"""The fine-tuning loop."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from fungiclef.config.schema import Config
from fungiclef.data.image_io import check_unreadable_limit
from fungiclef.errors import Paused, UserError
from fungiclef.evaluation.evaluate import format_validation_metrics
from fungiclef.inference.predict import predict_scores
from fungiclef.log import ALL_RANKS, is_progress_enabled
from fungiclef.models.classifier import Classifier
from fungiclef.models.model import Model
from fungiclef.models.serialization import open_tensor_file, save_tensor_file, strip_prefix
from fungiclef.runtime import Runtime
from fungiclef.scores import Scores
from fungiclef.training.batches import BatchDataset, MicroBatch, create_validation_options
from fungiclef.training.dataloader import open_dataloader
from fungiclef.training.head_init import blend_head_with_prototypes
from fungiclef.training.losses import BatchCriterion, ClassificationLoss
from fungiclef.training.memory import get_micro_batch_size
from fungiclef.training.metrics_log import MetricsLogger, compute_epoch_metrics
from fungiclef.training.optim import (
    compute_auto_lr,
    compute_lr_factor,
    create_optimizer,
    freeze_blocks,
    set_train_mode,
)
from fungiclef.training.progressive import set_patch_dropout, supports_patch_dropout
from fungiclef.training.run_directory import RunDirectory
from fungiclef.training.signals import StopPredicate

logger = logging.getLogger(__name__)

_MAX_FP16_SKIPPED_STEPS = 16  # the gradient scaler skips a few steps while it searches for its scale
_MIN_MINUTES_TO_COMPILE = 15  # compiling takes one or two minutes, which the remaining steps must recover
_COMPILE_WARMUP_STEPS = 5
_COMPILE_TIMED_STEPS = 10

# Keys of resume.safetensors.
_EPOCH_STATS_KEY = "tally"
_OPTIMIZER_PREFIX = "optimiser."
_EMA_PREFIX = "average."

type ValidationCallback = Callable[[Model, Scores | None], None]


class Trainer:
    """Fine-tune a model with AdamW, gradient accumulation, mixed precision, DDP and an optional EMA.

    Every random draw is derived from the seed and the step, so a resumed run equals an uninterrupted one.

    Args:
        model: The model, whose network is trained in place. Its config holds the training settings.
        train_table: The training annotations.
        runtime: The device, the precision and the process group.
        validation_table: The annotations to score after each epoch.
    """

    config: Config
    runtime: Runtime
    model: Model
    dataset: BatchDataset
    validation_table: pd.DataFrame | None
    network: Classifier
    loss: ClassificationLoss
    optimizer: torch.optim.Optimizer
    grad_scaler: torch.amp.GradScaler
    ema_network: Classifier | None

    step: int
    """The number of completed optimizer steps, including skipped ones."""
    history: list[dict[str, float]]
    """The rows of metrics.csv, one per validated epoch."""
    epoch_stats: Tensor
    """The current epoch's loss sum, applied steps and skipped steps. A device tensor, so that no step synchronizes."""

    def __init__(
        self, model: Model, train_table: pd.DataFrame, runtime: Runtime, validation_table: pd.DataFrame | None = None
    ) -> None:
        config = model.config
        self.config = config
        self.runtime = runtime
        self.model = model
        self.dataset = BatchDataset(train_table, model)
        self.validation_table = validation_table

        self.network = model.network.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        freeze_blocks(self.network, config.train.freeze)
        if config.runtime.gradient_checkpointing:
            self.network.backbone.network.set_grad_checkpointing(True)
        classes = model.classes
        self.loss = ClassificationLoss(config.train, len(classes), classes.poisonous, classes.get_taxa("genus"))
        self.loss.to(runtime.device)
        self.optimizer = create_optimizer(self.network, config.train)
        # Without fp16 the scale stays at 1, and the scaler only skips steps with non-finite gradients.
        self.grad_scaler = torch.amp.GradScaler(runtime.device.type, 2.0**14 if runtime.dtype == torch.float16 else 1.0)
        self.ema_network = copy.deepcopy(self.network).eval().requires_grad_(False) if config.train.ema else None

        self._running_stats = _get_running_stats(self.network)
        self._dispatcher = _CompiledDispatcher(self.network)
        self._forward: Any = _wrap_in_ddp(self._dispatcher) if runtime.world_size > 1 else self._dispatcher
        self._train_mode: tuple[bool, bool] | None = None
        set_train_mode(self.network)

        self.step = 0
        self.history = []
        self.epoch_stats = torch.zeros(3, device=runtime.device)

        self._is_early_phase = False
        self._phase_step = 0
        self._compile_timer_start = 0.0
        self._last_save_time = time.monotonic()
        self._reset_throughput_timer()

    @property
    def eval_network(self) -> Classifier:
        """The network to validate and save: the EMA if there is one."""
        return self.network if self.ema_network is None else self.ema_network

    def train(
        self,
        run_directory: RunDirectory,
        metrics_logger: MetricsLogger,
        should_stop: StopPredicate,
        on_validation: ValidationCallback,
    ) -> tuple[Model, Scores | None]:
        """Train to the last epoch, resuming from the state in `run_directory` if there is one.

        Args:
            run_directory: Receives the resume state.
            metrics_logger: Receives the metrics of each step and epoch.
            should_stop: Polled after each optimizer step.
            on_validation: Called on every rank after each epoch, with the model and its validation scores.

        Returns:
            The final model, and its validation scores if there is a validation table.

        Raises:
            Paused: If `should_stop` returned True. The state has been saved.
        """
        dataset = self.dataset
        self._log_settings()
        if run_directory.resume_path.exists():
            with open_tensor_file(run_directory.resume_path) as (header, tensors):
                self.load_state_dict(header | tensors)
        self._last_save_time = time.monotonic()
        self._reset_throughput_timer()

        model = self.model
        validation_scores = None
        if self.step // dataset.steps_per_epoch > len(self.history):  # the run stopped during a validation
            model, validation_scores = self._end_epoch(metrics_logger, on_validation)

        micro_batch_size = get_micro_batch_size(self.model, self.runtime)
        with (
            open_dataloader(dataset, self.step, micro_batch_size, self.runtime) as dataloader,
            self._create_progress_bar() as progress_bar,
        ):
            batches = self._report_decode_errors(dataloader)
            metrics_logger.reset_timer()
            for first_batch in batches:
                self._maybe_compile(first_batch)
                loss_and_grad_norm = self.train_step(chain([first_batch], batches))
                lr = max(group["lr"] for group in self.optimizer.param_groups)
                metrics_logger.log_step(self.step, len(self.history) + 1, lr, dataset.batch_size, loss_and_grad_norm)
                progress_bar.update(dataset.batch_size)
                if self.step % dataset.steps_per_epoch == 0:
                    self._save_state(run_directory)  # validation can outlast a scheduler's grace period after SIGTERM
                    model, validation_scores = self._end_epoch(metrics_logger, on_validation)
                self._maybe_save_or_pause(run_directory, metrics_logger, should_stop)
        return model, validation_scores

    def train_step(self, batches: Iterable[MicroBatch]) -> Tensor:
        """Consume `batches` up to the last micro-batch of one step, and take one optimizer step.

        A step with non-finite gradients changes neither the weights nor the BatchNorm statistics. That is decided on
        the device, without synchronization.

        Returns:
            The rank's loss and the gradient norm before clipping, as a device tensor of shape (2,).
        """
        config = self.config.train
        running_stats_before = _concatenate(self._running_stats)
        step_loss = torch.zeros((), device=self.runtime.device)
        for batch in batches:
            step_loss += self.forward_backward(batch)
            if batch.spec.is_last:
                break

        lr_factor = compute_lr_factor(self.step, self.dataset.steps_per_epoch, config)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        self.grad_scaler.unscale_(self.optimizer)
        grad_norm = nn.utils.clip_grad_norm_(self.network.parameters(), config.clip)
        is_finite = grad_norm.isfinite()
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update(None if self.runtime.dtype == torch.float16 else 1.0)
        self.optimizer.zero_grad()

        self._revert_running_stats_unless(is_finite, running_stats_before)
        self.epoch_stats += torch.stack([torch.where(is_finite, step_loss, 0), is_finite, ~is_finite])
        if self.ema_network is not None:
            # The decay warms up, or the EMA of a short run would be dominated by its initial weights.
            decay = min(config.ema, (1 + self.step) / (10 + self.step))
            torch._foreach_lerp_(_get_ema_tensors(self.ema_network), _get_ema_tensors(self.network), 1 - decay)
        self.step += 1
        return torch.stack([step_loss, grad_norm])

    def forward_backward(self, batch: MicroBatch) -> Tensor:
        """Accumulate the gradients of one micro-batch, and return its weighted contribution to the step's loss."""
        spec = batch.spec
        world_size = self.runtime.world_size
        if spec.is_first:
            torch.manual_seed(hash((self.config.train.seed, spec.step, self.runtime.rank)))
            self.loss.update_class_counts(self._to_device(torch.from_numpy(spec.global_labels)))
        loss_weight = len(spec.row_indices) * world_size / len(spec.global_labels)  # DDP divides by the world size
        with self._forward.no_sync() if world_size > 1 and not spec.is_last else nullcontext():
            loss = loss_weight * self._compute_loss(batch, self._forward)
            one_or_nan = 1 + 0 * loss.detach()  # propagates a non-finite loss to the gradients of every rank
            self.grad_scaler.scale(loss * one_or_nan).backward()
        return loss.detach()

    def validate(self, model: Model) -> Scores | None:
        """Return the scores of `model` on the validation table, or None if that is empty. Call it on every rank."""
        if self.validation_table is None or self.validation_table.empty:
            return None
        return predict_scores([model], self.validation_table, self.runtime, create_validation_options(self.config))

    def compile(self, batch: MicroBatch) -> None:
        """Compile the network for the shape of `batch`, between two steps. If this raises, training is unaffected.

        The trial backward pass runs outside DDP, which cannot recover from an aborted one.
        """
        self._dispatcher.compiled_forwards.clear()
        torch.compiler.reset()  # torch limits the recompilations of a function, and counts those of earlier runs
        compiled_forward = torch.compile(self.network.forward, dynamic=False)
        saved_buffers = [buffer.clone() for buffer in self.network.buffers()]
        try:
            self._compute_loss(batch, compiled_forward).backward()
        finally:
            self.optimizer.zero_grad()
            for buffer, saved_buffer in zip(self.network.buffers(), saved_buffers, strict=True):
                buffer.copy_(saved_buffer)
        self._dispatcher.compiled_forwards[len(batch.images)] = compiled_forward

    def state_dict(self) -> dict[str, Any]:
        """Return the state that resuming needs, as a flat dict of tensors and JSON values."""
        state: dict[str, Any] = {
            "step": self.step,
            "history": self.history,
            "scaler": self.grad_scaler.state_dict(),
            _EPOCH_STATS_KEY: self.epoch_stats,
        }
        for prefix, module in self._get_stateful_modules().items():
            state |= {prefix + name: tensor for name, tensor in module.state_dict().items()}
        for name, parameter in self.network.named_parameters():
            for key, tensor in self.optimizer.state.get(parameter, {}).items():
                state[f"{_OPTIMIZER_PREFIX}{name}/{key}"] = tensor
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for prefix, module in self._get_stateful_modules().items():
            module.load_state_dict(strip_prefix(state, prefix))
        for name, parameter in self.network.named_parameters():
            for key, tensor in strip_prefix(state, f"{_OPTIMIZER_PREFIX}{name}/").items():
                # Fused AdamW requires each moment to have the memory format of its parameter.
                target = torch.empty((), device=parameter.device) if key == "step" else torch.empty_like(parameter)
                self.optimizer.state[parameter][key] = target.copy_(tensor)
        self.epoch_stats.copy_(state[_EPOCH_STATS_KEY])
        self.grad_scaler.load_state_dict(state["scaler"])
        self.step = state["step"]
        self.history = state["history"]

    def _compute_loss(self, batch: MicroBatch, forward: Callable[..., Tensor]) -> Tensor:
        images = self._to_device(batch.images).permute(0, 3, 1, 2)  # (batch_size, 3, height, width), channels last
        criterion = BatchCriterion(
            self.loss,
            labels=self._to_device(batch.labels),
            labels_b=self._to_device(batch.labels_b),
            mixup_lambda=self._to_device(batch.mixup_lambda),
        )
        self._update_train_mode(batch.spec.is_early, is_single_image=len(images) == 1)
        with self.runtime.autocast():
            return forward(images, self._to_device(batch.metadata), criterion)

    def _update_train_mode(self, is_early: bool, is_single_image: bool) -> None:
        """Set patch dropout and the BatchNorm modes if they changed, or if validation left the network in eval mode."""
        if self.network.training and self._train_mode == (is_early, is_single_image):
            return
        self._train_mode = (is_early, is_single_image)
        if self.config.train.early_share and supports_patch_dropout(self.network):
            set_patch_dropout(self.network, self.config.train.early_patch_drop if is_early else 0)
        set_train_mode(self.network, is_single_image)

    def _to_device(self, tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor.to(self.runtime.device, non_blocking=True)

    def _revert_running_stats_unless(self, is_finite: Tensor, stats_before: Tensor) -> None:
        """Undo the BatchNorm updates of a skipped step. They happen in the forward pass, before the loss is known."""
        if not self._running_stats:
            return
        stats_after = _concatenate(self._running_stats)
        stats = torch.where(is_finite & stats_after.isfinite().all(), stats_after, stats_before)
        sizes = [len(buffer) for buffer in self._running_stats]
        torch._foreach_copy_(self._running_stats, list(stats.split(sizes)))

    def _maybe_compile(self, batch: MicroBatch) -> None:
        """Apply `runtime.compile` before a step. `auto` times a few steps, and compiles if the rest would take long.

        The early phase has a different input shape than the main phase, so each is timed and compiled separately.
        """
        if batch.spec.is_early != self._is_early_phase:
            self._is_early_phase = batch.spec.is_early
            self._phase_step = 0
            self._dispatcher.compiled_forwards.clear()
        mode = self.config.runtime.compile
        should_compile = mode is True and self._phase_step == 0
        if mode == "auto" and self._phase_step == _COMPILE_WARMUP_STEPS:
            self._compile_timer_start = time.monotonic()
        elif mode == "auto" and self._phase_step == _COMPILE_WARMUP_STEPS + _COMPILE_TIMED_STEPS:
            should_compile = self.runtime.can_compile and self._estimate_phase_minutes() > _MIN_MINUTES_TO_COMPILE
        self._phase_step += 1
        if not should_compile:
            return

        logger.info("Compiling the network, which takes a minute or two. Set runtime.compile=false to skip this.")
        try:
            self.compile(batch)
        except Exception as error:  # each stage of the compiler raises different exception types
            cause = str(error).strip().partition("\n")[0]
            logger.warning(
                "torch.compile failed, so training continues in eager mode (%s: %s).",
                type(error).__name__,
                cause,
                extra=ALL_RANKS,
            )

    def _estimate_phase_minutes(self) -> float:
        """Return the remaining minutes of the current phase within the time limit, as the minimum over the ranks."""
        minutes_per_step = (time.monotonic() - self._compile_timer_start) / 60 / _COMPILE_TIMED_STEPS
        minutes = self.dataset.count_remaining_phase_steps(self.step) * minutes_per_step
        return self.runtime.all_reduce_min(min(minutes, self.config.runtime.max_minutes or math.inf))[0]

    def _end_epoch(
        self, metrics_logger: MetricsLogger, on_validation: ValidationCallback
    ) -> tuple[Model, Scores | None]:
        """Validate and log the completed epoch. Return the validated model and its scores."""
        metrics_logger.flush()
        loss_sum, applied_steps, skipped_steps = self.epoch_stats.tolist()
        self.epoch_stats.zero_()
        throughput = self._measure_throughput()
        self._check_divergence(applied_steps, skipped_steps)

        self.runtime.broadcast_tensors(list(self.eval_network.buffers()))  # BatchNorm statistics differ between ranks
        model = replace(self.model, network=self.eval_network.eval())
        if self.step == self.dataset.total_steps and self.config.train.prototype_blend:
            blend_head_with_prototypes(model, self.dataset.table, self.runtime)
        validation_scores = self.validate(model)
        on_validation(model, validation_scores)

        epoch = len(self.history) + 1
        loss = np.mean(self.runtime.all_gather_object(loss_sum)) / max(applied_steps, 1)
        metrics = compute_epoch_metrics(validation_scores)
        self.history.append(
            {"epoch": epoch, "loss": loss, **metrics, "photos_per_s": throughput, "skipped": skipped_steps}
        )
        metrics_logger.log_epoch(self.history, self.step)
        fields = [f"epoch {epoch}", f"loss {loss:.4g}", f"{throughput:.4g} images/s"]
        if skipped_steps:
            fields.append(f"{skipped_steps:.0f} steps skipped")
        if metrics:
            fields.append(format_validation_metrics(metrics))
        logger.info("  ".join(fields))
        self._reset_throughput_timer()
        return model, validation_scores

    def _check_divergence(self, applied_steps: float, skipped_steps: float) -> None:
        max_skipped_steps = _MAX_FP16_SKIPPED_STEPS if self.grad_scaler.get_scale() != 1 else 0
        if skipped_steps > max(applied_steps, max_skipped_steps):
            raise UserError(
                f"Training diverged: {skipped_steps:.0f} of {applied_steps + skipped_steps:.0f} steps had a non-finite "
                f"loss. Start a new run with a lower train.lr (was {self.config.train.lr}) or train.precision=fp32."
            )

    def _maybe_save_or_pause(
        self, run_directory: RunDirectory, metrics_logger: MetricsLogger, should_stop: StopPredicate
    ) -> None:
        is_save_due = time.monotonic() - self._last_save_time >= 60 * self.config.runtime.save_minutes
        any_rank_stops, any_rank_saves = self.runtime.all_reduce_max(should_stop(), is_save_due)
        if self.step == self.dataset.total_steps:
            return
        if any_rank_stops or any_rank_saves:
            self._save_state(run_directory)
            metrics_logger.flush()
        if any_rank_stops:
            raise Paused(f"Saved after step {self.step} of {self.dataset.total_steps}.")

    def _save_state(self, run_directory: RunDirectory) -> None:
        if self.runtime.is_main_process:
            state = self.state_dict()
            tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
            header = {key: value for key, value in state.items() if key not in tensors}
            save_tensor_file(run_directory.resume_path, tensors, header)
        self.runtime.barrier()  # torchrun kills every rank as soon as one exits
        self._last_save_time = time.monotonic()

    def _get_stateful_modules(self) -> dict[str, nn.Module]:
        """Return the modules of the resume state, by key prefix."""
        modules: dict[str, nn.Module] = {"network.": self.network, "loss.": self.loss}
        if self.ema_network is not None:
            modules[_EMA_PREFIX] = self.ema_network
        return modules

    def _report_decode_errors(self, batches: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
        """Yield `batches`, warning once about each unreadable image and raising if there are too many."""
        decode_errors: dict[str, str] = {}
        for batch in batches:
            for path in batch.decode_errors.keys() - decode_errors.keys():
                logger.warning("Skipped %s: %s.", path, batch.decode_errors[path], extra=ALL_RANKS)
            decode_errors |= batch.decode_errors
            check_unreadable_limit(decode_errors, len(self.dataset.labels))
            yield batch

    def _log_settings(self) -> None:
        config = self.config.train
        if config.lr == "auto":
            logger.info("train.lr=auto gives a peak learning rate of %g.", compute_auto_lr(self.network))
        if config.poison_weight and not self.loss.has_poison_term:
            logger.warning("train.poison_weight has no effect: the data must list both poisonous and edible species.")

    def _create_progress_bar(self) -> tqdm:
        batch_size = self.dataset.batch_size
        return tqdm(
            total=self.dataset.total_steps * batch_size,
            initial=self.step * batch_size,
            unit=" images",
            disable=None if is_progress_enabled() else True,  # None shows the bar on a terminal only
        )

    def _reset_throughput_timer(self) -> None:
        self._throughput_start_step = self.step
        self._throughput_start_time = time.monotonic()

    def _measure_throughput(self) -> float:
        """Return the images per second since the timer was reset, or NaN if no step was taken."""
        num_images = (self.step - self._throughput_start_step) * self.dataset.batch_size
        return num_images / (time.monotonic() - self._throughput_start_time) if num_images else np.nan


class _CompiledDispatcher(nn.Module):
    """Run the compiled network on the batch size that it was compiled for, and the eager network on any other."""

    def __init__(self, network: Classifier) -> None:
        super().__init__()
        self.network = network
        self.compiled_forwards: dict[int, Callable[..., Tensor]] = {}  # by batch size

    def forward(self, images: Tensor, metadata: Tensor, criterion: BatchCriterion) -> Tensor:
        forward = self.compiled_forwards.get(len(images), self.network)
        return forward(images, metadata, criterion)


def _wrap_in_ddp(module: nn.Module) -> DistributedDataParallel:
    ddp_module = DistributedDataParallel(module, gradient_as_bucket_view=True)
    ddp_module.broadcast_buffers = False  # the keyword is deprecated, and torch 2.11 lacks `forward_sync_buffers`
    return ddp_module


def _get_running_stats(network: nn.Module) -> list[Tensor]:
    return [buffer for name, buffer in network.named_buffers() if name.endswith(("running_mean", "running_var"))]


def _get_ema_tensors(network: nn.Module) -> list[Tensor]:
    return [parameter.detach() for parameter in network.parameters()] + _get_running_stats(network)


def _concatenate(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if tensors else torch.empty(0)
