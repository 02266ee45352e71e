"""Template rendering for all HTML pages. A page embeds its CSS, JavaScript and images, so it works offline."""

import base64
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np

from fungiclef.data.image_io import ImageDecodeError, decode_image, downscale_image

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")

# Counted as if the images were square. It gives about 50 MB of base64 JPEG, which a browser opens in a second or two.
_MAX_PIXELS_PER_PAGE = 200_000_000
_MIN_IMAGE_SIZE = 300
_MAX_IMAGE_SIZE = 720
_JPEG_QUALITY = 70
_SMALL_IMAGE_JPEG_QUALITY = 88  # the viewer magnifies a small image more, and its compression artifacts with it
_THREAD_COUNT = 4


class ImageStore:
    """The images of one page. Each file is embedded once, however often the page shows it."""

    def __init__(self) -> None:
        self._images: list[str | np.ndarray] = []
        self._index_by_path: dict[str, int] = {}

    def add_image(self, image: str | np.ndarray) -> int:
        """Add a path or an RGB array of shape (height, width, 3), and return its index in `encode_data_urls()`."""
        if isinstance(image, str):
            if image in self._index_by_path:
                return self._index_by_path[image]
            self._index_by_path[image] = len(self._images)
        self._images.append(image)
        return len(self._images) - 1

    def encode_data_urls(self) -> list[str]:
        """Return a JPEG data URL for each image, or "" if it is unreadable. More images get a lower resolution."""
        image_size = math.isqrt(_MAX_PIXELS_PER_PAGE // max(len(self._images), 1))
        image_size = min(max(image_size, _MIN_IMAGE_SIZE), _MAX_IMAGE_SIZE)
        with ThreadPoolExecutor(_THREAD_COUNT) as executor:
            return list(executor.map(lambda image: _encode_data_url(image, image_size), self._images))


def render_template(template_name: str, template_directory: Path = TEMPLATE_DIRECTORY, /, **context: Any) -> str:
    """Render a Jinja template that extends base.html. All values are HTML-escaped.

    Args:
        template_name: The template's path relative to `template_directory`.
        template_directory: Searched before this package's templates, which include base.html and macros.html.
        context: The template's variables.
    """
    template = _get_environment(template_directory).get_template(template_name)
    return template.render(context, image_store=ImageStore())


def format_count(count: int, noun: str) -> str:
    """Format a count with its singular or plural noun, as in "1 image" and "1,200 classes"."""
    if count == 1:
        return f"1 {noun}"
    plural_suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{plural_suffix}"


def load_thumbnail(path: str, image_size: int) -> np.ndarray | None:
    """Return the uncropped RGB image with a shorter edge of at most `image_size`, or None if it is unreadable."""
    try:
        return downscale_image(decode_image(path, image_size), image_size)
    except ImageDecodeError:
        return None


@cache
def _get_environment(template_directory: Path) -> jinja2.Environment:
    loader = jinja2.FileSystemLoader([template_directory, TEMPLATE_DIRECTORY])
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "format_count": format_count,
        "format_integer": "{:,}".format,
        "format_percent": _format_percent,
    }
    return environment


def _format_percent(fraction: float, decimals: int = 1) -> str:
    return "" if math.isnan(fraction) else f"{fraction:.{decimals}%}"


def _encode_data_url(image: str | np.ndarray, image_size: int) -> str:
    pixels = load_thumbnail(image, image_size) if isinstance(image, str) else image
    if pixels is None:
        return ""
    quality = _SMALL_IMAGE_JPEG_QUALITY if min(pixels.shape[:2]) < _MIN_IMAGE_SIZE else _JPEG_QUALITY
    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.tobytes()).decode()
