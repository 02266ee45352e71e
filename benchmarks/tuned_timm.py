"""A tuned timm fine-tuning script: mixed precision, channels-last, fused AdamW and mild crops."""

import os

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import create_transform
from timm.optim import param_groups_weight_decay
from timm.scheduler import CosineLRScheduler
from torch.utils.data import DataLoader, Dataset

HEAD_LR_FACTOR = 10
WEIGHT_DECAY = 0.05


class ImageDataset(Dataset):
    def __init__(self, paths, labels, transform):
        self.paths = paths
        self.labels = labels
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), self.labels[index]


def fine_tune(backbone, image_size, train_table, validation_table, runtime, *, epochs, lr, batch_size, seed):
    """Return the class ids (num_classes,) and the validation logits (num_images, num_classes)."""
    torch.manual_seed(seed)
    class_ids, labels = np.unique(train_table["label"], return_inverse=True)
    model_args = {"img_size": image_size} if backbone.startswith("vit") else {}
    model = timm.create_model(backbone, pretrained=True, num_classes=len(class_ids), drop_path_rate=0.1, **model_args)
    model.to(runtime.device, memory_format=torch.channels_last)
    compiled_model = torch.compile(model) if runtime.can_compile else model

    normalization = {key: model.pretrained_cfg[key] for key in ("mean", "std")}
    worker_args = {"num_workers": min(8, os.cpu_count()), "persistent_workers": True} if runtime.is_cuda else {}
    transform = create_transform(image_size, is_training=True, scale=(0.35, 1), color_jitter=None, **normalization)
    dataset = ImageDataset(train_table["path"].tolist(), labels, transform)
    loader = DataLoader(dataset, batch_size, shuffle=True, drop_last=True, pin_memory=runtime.is_cuda, **worker_args)

    optimizer = torch.optim.AdamW(create_parameter_groups(model, lr), lr, fused=True)
    total_steps = epochs * len(loader)
    scheduler = CosineLRScheduler(optimizer, total_steps, lr / 100, warmup_t=len(loader) // 2, t_in_epochs=False)
    scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)

    def compute_logits(network, images):
        with runtime.autocast():
            return network(images.to(runtime.device, memory_format=torch.channels_last, non_blocking=True)).float()

    for epoch in range(epochs):
        for step, (images, targets) in enumerate(loader, epoch * len(loader)):
            scheduler.step_update(step)
            logits = compute_logits(compiled_model, images)
            loss = F.cross_entropy(logits, targets.to(runtime.device), label_smoothing=0.1)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    model.eval()
    transform = create_transform(image_size, **normalization)
    dataset = ImageDataset(validation_table["path"].tolist(), validation_table["label"].tolist(), transform)
    with torch.no_grad():
        batch_logits = [compute_logits(model, images) for images, _ in DataLoader(dataset, batch_size, **worker_args)]
    return class_ids, torch.cat(batch_logits).cpu().numpy()


def create_parameter_groups(model, lr):
    head_parameters = list(model.get_classifier().parameters())
    head_ids = set(map(id, head_parameters))
    no_weight_decay = model.no_weight_decay() if hasattr(model, "no_weight_decay") else ()
    groups = param_groups_weight_decay(model, WEIGHT_DECAY, no_weight_decay)
    for group in groups:
        group["params"] = [parameter for parameter in group["params"] if id(parameter) not in head_ids]
    return [*groups, {"params": head_parameters, "lr": HEAD_LR_FACTOR * lr, "weight_decay": WEIGHT_DECAY}]
