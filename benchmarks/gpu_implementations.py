"""One network's training step and forward pass in three implementations: fungiclef, tuned timm, the 2022 winner's."""

import os
import time
from unittest import mock

import cv2
import numpy as np
import timm
import torch
import torch.nn.functional as F

import plain_metaformer
from fungiclef.class_index import Classes
from fungiclef.config.schema import Config
from fungiclef.data.annotations import create_annotation_table
from fungiclef.data.metadata import MetadataEncoder
from fungiclef.inference.optimize import optimize_for_inference
from fungiclef.inference.predict import PredictOptions, predict_scores
from fungiclef.models.metaformer import MetaFormer
from fungiclef.models.model import create_model
from fungiclef.runtime import Runtime
from fungiclef.training.batches import BatchDataset
from fungiclef.training.dataloader import open_dataloader
from fungiclef.training.memory import get_micro_batch_size
from fungiclef.training.trainer import Trainer

NUM_CLASSES = 1604
VOCABULARY_SIZES = {"country": 34, "substrate": 32, "habitat": 31}
METADATA_DIMS = [4, *VOCABULARY_SIZES.values()]
NUM_CORES = 4
WARMUP_STEPS = 3


class Implementation:
    """A subclass defines `setup`, and `train_step` and `forward` on one batch that is already on the device."""

    def __init__(self, backbone, image_size, batch_size, use_compile, directory):
        self.backbone = backbone
        self.image_size = image_size
        self.batch_size = batch_size
        self.use_compile = use_compile
        self.directory = directory
        self.runtime = Runtime.initialize()
        self.setup()
        for _ in range(WARMUP_STEPS):  # compiles, and runs cuDNN's autotuner
            self.train_step()
            self.forward()
        if self.runtime.is_cuda:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def measure_throughput(self, method_name, seconds):
        """Return the images per second of `train_step` or `forward`."""
        start_time = self.get_synchronized_time()
        image_count = 0
        while time.perf_counter() < start_time + seconds:
            getattr(self, method_name)()
            image_count += self.batch_size
        return image_count / (self.get_synchronized_time() - start_time)

    def get_peak_gb(self):
        return get_peak_gb(self.runtime)

    def get_synchronized_time(self):
        if self.runtime.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()


class Fungiclef(Implementation):
    def setup(self):
        self.model = create_untrained_model(self.backbone, self.image_size, self.batch_size)
        compiled_batch_size = self.batch_size if self.use_compile else None
        self.inference_network = optimize_for_inference(self.model.network, self.runtime, compiled_batch_size)
        self.trainer = Trainer(self.model, write_jpegs(self.directory / "batch", self.batch_size), self.runtime)
        batch = self.trainer.dataset[next(self.trainer.dataset.iter_specs(0, self.batch_size))]
        device = self.runtime.device
        self.batch = batch._replace(images=batch.images.to(device), metadata=batch.metadata.to(device))
        if self.use_compile:
            self.trainer.compile(self.batch)

    def train_step(self):
        self.trainer.train_step([self.batch])

    @torch.no_grad()
    def forward(self):
        network = self.inference_network
        with self.runtime.autocast():
            network.predict(network.normalize(self.batch.images.permute(0, 3, 1, 2)), self.batch.metadata)
        assert not getattr(network.backbone.forward, "failed", False), "compiling for inference failed"

    def measure_jpeg_throughput(self, image_count):
        """Return images per second on four cores: in the first epoch, in the second (cached), and in inference."""
        table = write_jpegs(self.directory / "dataset", image_count)
        if hasattr(os, "sched_setaffinity"):
            cores = sorted(os.sched_getaffinity(0))[:NUM_CORES]
            for thread in os.scandir("/proc/self/task"):
                os.sched_setaffinity(int(thread.name), cores)
        dataset = BatchDataset(table, self.model)
        throughputs = []
        with open_dataloader(dataset, 0, self.batch_size, self.runtime) as loader:
            self.trainer.train_step(loader)  # starts the workers
            for step_count in (dataset.steps_per_epoch - 1, dataset.steps_per_epoch):
                start_time = self.get_synchronized_time()
                for _ in range(step_count):
                    self.trainer.train_step(loader)
                throughputs.append(step_count * self.batch_size / (self.get_synchronized_time() - start_time))
        options = PredictOptions(tta="centre", batch_size=self.batch_size, progress=False)
        # Use the network that `forward` timed, which is compiled as it would be for a competition's table.
        with mock.patch("fungiclef.inference.engine.optimize_for_inference", return_value=self.inference_network):
            start_time = self.get_synchronized_time()
            predict_scores([self.model], table, self.runtime, options)
        return [*throughputs, image_count / (self.get_synchronized_time() - start_time)]


class TunedTimm(Implementation):
    """timm's train.py and validate.py with --amp --channels-last --torchcompile, and a fused AdamW."""

    memory_format = torch.channels_last

    def setup(self):
        self.network = self.create_network().to(self.runtime.device, memory_format=self.memory_format)
        self.compiled_network = torch.compile(self.network) if self.use_compile else self.network
        self.optimizer = torch.optim.AdamW(self.network.parameters(), 1e-4, fused=True)
        self.scaler = torch.amp.GradScaler(self.runtime.device.type, enabled=self.runtime.dtype == torch.float16)
        with self.runtime.device:
            images = torch.randn(self.batch_size, 3, self.image_size, self.image_size)
            self.images = images.contiguous(memory_format=self.memory_format)
            self.labels = torch.randint(NUM_CLASSES, (self.batch_size,))

    def create_network(self):
        model_args = {"img_size": self.image_size} if "vit" in self.backbone else {}
        return timm.create_model(self.backbone, num_classes=NUM_CLASSES, drop_path_rate=0.1, **model_args)

    def train_step(self):
        if not self.network.training:
            self.network.train()
        with self.runtime.autocast():
            loss = F.cross_entropy(self.compiled_network(self.images), self.labels)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 5)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def forward(self):
        if self.network.training:
            self.network.eval()
        with self.runtime.autocast():
            self.compiled_network(self.images)


class Winner2022(TunedTimm):
    """MetaFormer as its paper states it: eager, channels-first, in mixed precision."""

    memory_format = torch.contiguous_format

    def create_network(self):
        self.use_compile = False
        return PlainMetaFormer(self.backbone, self.image_size)


class PlainMetaFormer(torch.nn.Module):
    def __init__(self, name, image_size):
        super().__init__()
        self.network = MetaFormer(name, image_size, METADATA_DIMS)
        self.head = torch.nn.Linear(self.network.num_features, NUM_CLASSES)

    def forward(self, images):
        metadata = images.new_zeros(len(images), sum(METADATA_DIMS))
        return self.head(plain_metaformer.forward(self.network, images, metadata))


def create_untrained_model(backbone, image_size, batch_size):
    settings = {
        "model": {"backbone": backbone, "pretrained": False},
        "data": {"image_size": image_size},
        "train": {"batch_size": batch_size, "epochs": 2},
    }
    classes = Classes(list(range(NUM_CLASSES)), [""] * NUM_CLASSES, [1] * NUM_CLASSES)
    vocabularies = {group: list(map(str, range(size))) for group, size in VOCABULARY_SIZES.items()}
    return create_model(Config.model_validate(settings), classes, MetadataEncoder({"date": []} | vocabularies))


def measure_automatic_micro_batch(backbone, image_size, batch_size, directory):
    """Take two steps at the automatic micro-batch size. Return that size and the GPU's peak GB."""
    runtime = Runtime.initialize()
    model = create_untrained_model(backbone, image_size, batch_size)
    trainer = Trainer(model, write_jpegs(directory, 1).iloc[[0] * batch_size], runtime)
    spec = next(trainer.dataset.iter_specs(0, get_micro_batch_size(model, runtime)))
    batch = trainer.dataset[spec._replace(is_last=True)]
    for _ in range(2):  # AdamW's moments exist only from the second step on
        trainer.train_step([batch])
    return len(batch.images), get_peak_gb(runtime)


def get_peak_gb(runtime):
    return torch.cuda.max_memory_reserved() / 1e9 if runtime.is_cuda else None


def write_jpegs(directory, image_count):
    """Write 1,600 px JPEGs with detail at every scale, and return their table. A comment makes each file unique."""
    rng = np.random.default_rng(0)
    octaves = [rng.random((3 * cells, 4 * cells, 3), np.float32) for cells in (2, 8, 32, 128, 400)]
    pixels = 255 * np.average([cv2.resize(octave, (1600, 1200)) for octave in octaves], 0, weights=[4, 3, 2, 1, 0.5])
    jpeg = cv2.imencode(".jpg", pixels.astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()
    directory.mkdir(parents=True)
    paths = [directory / f"{index}.jpg" for index in range(image_count)]
    for path in paths:
        comment = str(path).encode()
        path.write_bytes(jpeg[:2] + b"\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment + jpeg[2:])
    image_ids = list(map(str, paths))
    return create_annotation_table(image_ids).assign(path=image_ids, label=np.arange(image_count) % NUM_CLASSES)
