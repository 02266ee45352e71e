"""fungiclef's side of speed.py: the components that no command runs alone, with default settings.

Imports are local, because some cases are timed as whole processes.
"""

import json
import sys
import time


def build_model(data_directory, config_name, *overrides):
    """Return an untrained model and its training table."""
    from fungiclef.config.loading import find_config_file, load_config
    from fungiclef.config.schema import Config
    from fungiclef.data.dataset import Dataset
    from fungiclef.training.datasets import CheckedDataset
    from fungiclef.training.initialization import RunInputs, build_initial_model

    overrides = ["model.pretrained=false", "data.train_on_val=true", *overrides]
    config = load_config(Config, find_config_file(config_name), overrides)
    inputs = RunInputs.from_config(config, CheckedDataset(Dataset(data_directory)))
    return build_initial_model(inputs), inputs.splits.train


def time_loading(data_directory, epochs):
    """Load on one core, as the baseline does."""
    import cv2

    from fungiclef.runtime import Runtime
    from fungiclef.training.batches import BatchDataset

    cv2.setNumThreads(0)
    model, table = build_model(data_directory, "convnext_tiny_384", f"train.epochs={epochs}", "train.batch_size=8")
    dataset = BatchDataset(table, model)
    Runtime.initialize()
    start_time = time.perf_counter()
    image_count = sum(len(dataset[spec].images) for spec in dataset.iter_specs(0, 8))
    return {"throughput": image_count / (time.perf_counter() - start_time)}


def time_forward(data_directory, precision):
    import torch

    from fungiclef.inference.engine import get_default_batch_size, open_batch_executor
    from fungiclef.inference.optimize import optimize_for_inference
    from fungiclef.runtime import Runtime

    runtime = Runtime.initialize(precision)
    model, _ = build_model(data_directory, "metaformer_0_384")
    network = optimize_for_inference(model.network, runtime)
    batch_size = get_default_batch_size(384, runtime)
    with runtime.device:
        images = torch.randint(256, (batch_size, 3, 384, 384), dtype=torch.uint8)
        metadata = torch.randn(batch_size, sum(model.metadata_encoder.group_dims))

    def forward(batch):
        return network.predict(network.normalize(batch), metadata)[0]

    with open_batch_executor(runtime) as map_batches:
        for batch_count in (4, 32):  # the first round is the warm-up
            start_time = time.perf_counter()
            map_batches(forward, [images] * batch_count)[-1].cpu()
    throughput = batch_count * batch_size / (time.perf_counter() - start_time)
    return describe_throughput(throughput, model, runtime, passes_per_image=1)


def time_training(data_directory, precision, config_name, batch_size, step_count):
    """Time the path from the image cache to the optimizer step. Two warm-up steps are not timed."""
    from fungiclef.runtime import Runtime
    from fungiclef.training.dataloader import open_dataloader
    from fungiclef.training.memory import get_micro_batch_size
    from fungiclef.training.trainer import Trainer

    runtime = Runtime.initialize(precision)
    model, table = build_model(data_directory, config_name, f"train.batch_size={batch_size}")
    trainer = Trainer(model, table, runtime)
    with open_dataloader(trainer.dataset, 0, get_micro_batch_size(model, runtime), runtime) as loader:
        for round_steps in (2, int(step_count)):
            start_time = time.perf_counter()
            for _ in range(round_steps):
                trainer.train_step(loader)
            trainer.epoch_stats.cpu()  # synchronizes with the GPU
        throughput = round_steps * trainer.dataset.batch_size / (time.perf_counter() - start_time)
    return describe_throughput(throughput, model, runtime, passes_per_image=3)


def check_table(data_directory):
    from fungiclef.data.checks import check_dataset
    from fungiclef.data.dataset import Dataset

    check_dataset(Dataset(data_directory), splits=()).raise_for_errors()
    return {}


def describe_throughput(throughput, model, runtime, passes_per_image):
    """Add the efficiency: the network's FLOP/s as a fraction of those of a large matrix product."""
    from fungiclef.pipeline.estimate import count_flops, measure_matmul_flops

    peak_flops = measure_matmul_flops(runtime)
    efficiency = throughput * passes_per_image * count_flops(model.config) / peak_flops
    return {"throughput": throughput, "peak_flops": peak_flops, "efficiency": efficiency}


if __name__ == "__main__":
    function_name, *arguments = sys.argv[1:]
    print(json.dumps(globals()[function_name](*arguments)))
