"""The baseline of speed.py: Pillow, timm's stock transforms, eager NCHW, and mixed precision on a GPU."""

import json
import sys
import time
from itertools import islice
from pathlib import Path

import pandas as pd
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, create_transform
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

IS_CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if IS_CUDA else "cpu")
BATCH_SIZE = 64 if IS_CUDA else 8
NUM_WORKERS = 4 if IS_CUDA else 2
# Fork is the fastest start method, and the transforms hold lambdas, which cannot be pickled.
LOADER_ARGS = {"num_workers": NUM_WORKERS, "pin_memory": IS_CUDA, "multiprocessing_context": "fork"}


class ImageDataset(Dataset):
    def __init__(self, data_directory, table_name, transform):
        self.table = pd.read_csv(Path(data_directory, table_name))
        self.image_directory = Path(data_directory, "DF20")
        self.transform = transform

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return self.transform(Image.open(self.image_directory / self.table["image_path"][index]).convert("RGB"))


def create_train_dataset(data_directory, image_size):
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel", "interpolation": "bicubic"}
    transform = create_transform(image_size, is_training=True, **options)
    return ImageDataset(data_directory, "DF20-train_metadata.csv", transform)


def create_train_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    scaler = torch.amp.GradScaler(enabled=IS_CUDA)

    def train_step(*inputs):
        with torch.autocast(DEVICE.type, enabled=IS_CUDA):
            logits = model(*inputs)
            loss = torch.nn.functional.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long, device=DEVICE))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return train_step


def time_loading(data_directory):
    torch.set_num_threads(1)
    start_time = time.perf_counter()
    image_count = sum(map(len, DataLoader(create_train_dataset(data_directory, 384), 8, shuffle=True)))
    return {"throughput": image_count / (time.perf_counter() - start_time)}


def time_metaformer(mode):
    """`mode` is "step" or "forward"."""
    import plain_metaformer  # the other cases are timed as whole processes, and must not pay for these imports
    from fungiclef.models.metaformer import MetaFormer

    MetaFormer.forward = plain_metaformer.forward
    model = MetaFormer("metaformer_0", 384, [4, 34, 32, 31]).to(DEVICE).train(mode == "step")
    inputs = torch.randn(BATCH_SIZE, 3, 384, 384, device=DEVICE), torch.randn(BATCH_SIZE, 101, device=DEVICE)

    @torch.no_grad()
    @torch.autocast(DEVICE.type, enabled=IS_CUDA)
    def forward(*inputs):
        return model(*inputs).sum().item()

    run_batch = create_train_step(model) if mode == "step" else forward
    run_batch(*inputs)
    batch_count = 10 if IS_CUDA else 3
    start_time = time.perf_counter()
    for _ in range(batch_count):
        run_batch(*inputs)
    return {"throughput": batch_count * BATCH_SIZE / (time.perf_counter() - start_time)}


def time_training(data_directory, image_size, batch_size, step_count):
    """Train ConvNeXt-T from JPEG files. Two warm-up steps are not timed."""
    train_step = create_train_step(timm.create_model("convnext_tiny", num_classes=260, drop_path_rate=0.1).to(DEVICE))
    dataset = create_train_dataset(data_directory, int(image_size))
    loader = DataLoader(dataset, int(batch_size), shuffle=True, **LOADER_ARGS)
    end_times = []
    for images in islice(loader, 2 + int(step_count)):
        train_step(images.to(DEVICE, non_blocking=True))
        end_times.append(time.perf_counter())
    return {"throughput": int(step_count) * int(batch_size) / (end_times[-1] - end_times[1])}


@torch.no_grad()
def write_submission(data_directory, checkpoint_path, image_size, crop_count, output_path):
    image_size = int(image_size)
    tensors = load_file(checkpoint_path)
    model = timm.create_model("convnext_tiny", num_classes=len(tensors["0.head.bias"]))
    state_dict = {
        key.removeprefix("0.backbone.network.").replace("0.head.", "head.fc."): value for key, value in tensors.items()
    }
    model.load_state_dict({key: state_dict[key] for key in model.state_dict()})
    model.to(DEVICE).eval()
    center_crop = transforms.CenterCrop(image_size)
    steps = [
        transforms.Resize(int(image_size / 0.875), transforms.InterpolationMode.BICUBIC),
        transforms.TenCrop(image_size) if crop_count == "10" else lambda image: [center_crop(image)],
        lambda views: torch.stack([transforms.functional.to_tensor(view) for view in views]),
        transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
    ]
    dataset = ImageDataset(data_directory, "FungiCLEF2022_test_metadata.csv", transforms.Compose(steps))
    batch_logits = []
    for views in DataLoader(dataset, BATCH_SIZE, **LOADER_ARGS):
        with torch.autocast(DEVICE.type, enabled=IS_CUDA):
            logits = model(views.flatten(0, 1).to(DEVICE)).unflatten(0, views.shape[:2])
        batch_logits.append(logits.mean(1).float().cpu())
    pd.DataFrame(torch.cat(batch_logits)).groupby(dataset.table["gbifID"]).mean().idxmax(axis=1).to_csv(output_path)
    return {}


if __name__ == "__main__":
    function_name, *arguments = sys.argv[1:]
    print(json.dumps(globals()[function_name](*arguments)))
