"""Builders for the tests of inference, classification and export."""

import json
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fungiclef.checkpoints.checkpoint import Checkpoint, EnsembleMember
from fungiclef.inference.classify import classify_images
from fungiclef.inference.dataloader import ChunkSpec, load_chunks
from fungiclef.inference.image_table import create_image_table
from fungiclef.inference.predict import PredictOptions
from fungiclef.inference.views import create_views
from support import CPU_RUNTIME, FIXTURE_DIRECTORY

FORMAT_2_DIRECTORY = FIXTURE_DIRECTORY / "v2"
PRIVATE_DIRECTORY = "/home/jane doe/private"


def create_noise_image(height, width):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def render_views(image, tta, image_size, normalize=lambda images: images):
    """Return the views of one image, as `(num_views, 3, image_size, image_size)`."""
    views = create_views(tta, image_size, scale=1 / 0.875)
    chunk_spec = ChunkSpec(np.arange(1), {view.resize for view in views})
    (chunk,) = load_chunks([chunk_spec], ["image"], lambda *_: image, CPU_RUNTIME)
    return torch.cat([view.apply(chunk.images[view.resize], normalize) for view in views])


def save_white_image(path, timestamp=None, gps=None):
    exif = Image.Exif()
    if timestamp:
        exif[IFD.Exif] = {Base.DateTimeOriginal: timestamp}
    if gps:
        tags = (GPS.GPSLatitudeRef, GPS.GPSLatitude, GPS.GPSLongitudeRef, GPS.GPSLongitude)
        exif[IFD.GPSInfo] = dict(zip(tags, gps, strict=True))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 40), "white").save(path, exif=exif)
    return path


def classify_source(checkpoint, source, **kwargs):
    return classify_images(checkpoint, create_image_table(source), CPU_RUNTIME, PredictOptions(), **kwargs)


def replace_model_fields(checkpoint, **changes):
    return Checkpoint([EnsembleMember([replace(checkpoint.models[0], **changes)])])


def copy_checkpoint(source, destination, edit_header=None, edit_reference=None):
    """Copy a checkpoint file. The callbacks modify its header and its reference header in place."""
    with safe_open(source, "pt") as file:
        header = json.loads(file.metadata()["fungiclef"])
    tensors = load_file(source)
    if edit_header:
        edit_header(header)
    if edit_reference:
        reference = json.loads(tensors["reference.0.header"].numpy().tobytes())
        edit_reference(reference)
        tensors["reference.0.header"] = torch.tensor(list(json.dumps(reference).encode()), dtype=torch.uint8)
    destination.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, destination, {"fungiclef": json.dumps(header)})
    return destination
