"""Image decoding, header checks, resizing, and the disk cache of downscaled images.

Decoded images are upright sRGB uint8 arrays of shape `(height, width, 3)`. A size refers to the shorter edge.
"""

import io
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageCms

from fungiclef.data.color_profiles import get_srgb_transform, is_png, open_png_without_text
from fungiclef.errors import UserError
from fungiclef.io import compute_stat_digest, get_cache_directory, write_cache_file

MAX_PIXELS = 500_000_000  # pixel-shift cameras produce up to 400 megapixels
MAX_UNREADABLE_FRACTION = 0.02
MISSING_REASON = "missing"
_ALWAYS_ALLOWED_UNREADABLE_COUNT = 5

# All smaller sizes decode identically, so that a model's input does not depend on the rest of its ensemble.
_MIN_DECODE_SIZE = 464
_MIN_PIXELS_FOR_STRIPS = 64_000_000
_CACHE_JPEG_QUALITY = 92

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
_PILLOW_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, MemoryError, struct.error)
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_JPEG_START_OF_IMAGE = b"\xff\xd8"
_JPEG_END_OF_IMAGE = b"\xff\xd9"
_JPEG_START_OF_FRAME = (0xFFC0, 0xFFC2)  # baseline, progressive
_JPEG_START_OF_SCAN = 0xFFDA
_JPEG_APP2 = 0xFFE2  # contains the ICC profile
# By EXIF orientation. The flip follows the transposition.
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_CV2_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}

_PIXEL_LIMIT_LOCK = threading.Lock()


class ImageDecodeError(Exception):
    """An image is missing or cannot be decoded. The message is the reason, without the path."""


def decode_image(path: str, min_size: int, allow_truncated: bool = True) -> np.ndarray:
    """Decode an image, at a reduced resolution where that is faster.

    Args:
        path: The image file. Its format is detected from its content.
        min_size: The shorter edge is not reduced below this size. A smaller image is not enlarged.
        allow_truncated: Return the decodable rows of a truncated JPEG instead of raising.

    Raises:
        ImageDecodeError: If the file is missing, corrupt, of an unsupported format or larger than `MAX_PIXELS`.
    """

    def decode_pixels(image: Image.Image) -> np.ndarray:
        try:
            pixels = _decode_srgb(image, min_size)
        except OSError:
            if not allow_truncated or image.format not in ("JPEG", "MPO"):
                raise
            pixels = _decode_truncated_jpeg(path, min_size)
        if image.format == "TIFF":  # Pillow applies a TIFF's orientation itself
            return pixels
        return _apply_orientation(pixels, _parse_exif(image).get(ExifTags.Base.Orientation, 1))

    return _process_image(path, decode_pixels)


def _decode_srgb(image: Image.Image, min_size: int) -> np.ndarray:
    min_size = max(min_size, _MIN_DECODE_SIZE)
    transform = get_srgb_transform(image)
    image.draft("RGB", (min_size, min_size))
    reduction_factor = max(1, min(image.size) // (2 * min_size))
    if image.width * image.height < _MIN_PIXELS_FOR_STRIPS:
        # Only JPEG decodes at a reduced size, and a color transform costs far more per pixel than a reduction.
        return _convert_to_srgb(image, transform, reduction_factor if transform else 1)
    # Convert in strips, because each full-size copy would take up to 2 GB.
    strip_height = 64 * reduction_factor
    strips = []
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        strips.append(_convert_to_srgb(strip, transform, reduction_factor))
    return np.concatenate(strips)


def _convert_to_srgb(
    image: Image.Image, transform: ImageCms.ImageCmsTransform | None, reduction_factor: int
) -> np.ndarray:
    """Return 8-bit sRGB pixels, downscaled by `reduction_factor`."""
    if transform is None or transform.input_mode != "CMYK":
        image = _convert_to_rgb(image)
    if reduction_factor > 1:
        image = image.reduce(reduction_factor)
    if transform is not None:
        image = transform.apply(image.convert(transform.input_mode))
    return np.asarray(image)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return 8-bit RGB, with any transparency composited on white."""
    if image.mode.startswith("I"):  # 16-bit grayscale, which convert() would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode_truncated_jpeg(path: str, min_size: int) -> np.ndarray:
    """Return the decodable rows. With an end marker appended, the decoder fills the lost rows with uniform gray."""
    content = io.BytesIO(Path(path).read_bytes() + _JPEG_END_OF_IMAGE)
    pixels = _decode_srgb(Image.open(content, formats=["JPEG"]), min_size)
    decoded_rows = np.flatnonzero((pixels != pixels[-1, -1]).any(axis=(1, 2)))
    if not len(decoded_rows) or decoded_rows[-1] < len(pixels) / 4:
        raise ValueError("truncated: less than 25% of the rows can be decoded")
    return pixels[: decoded_rows[-1] + 1]


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in _TRANSPOSED_ORIENTATIONS:
        pixels = cv2.transpose(pixels)
    flip_code = _CV2_FLIP_CODES.get(orientation)
    return pixels if flip_code is None else cv2.flip(pixels, flip_code)


def _process_image[Result](path: str, function: Callable[[Image.Image], Result]) -> Result:
    """Return `function` of the opened image, and convert every decoder failure to ImageDecodeError."""
    try:
        try:
            return _open_and_apply(path, function)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            # Pillow's limit of 179 megapixels is global to the host program, so it is disabled only for this retry.
            with _disable_pillow_pixel_limit():
                return _open_and_apply(path, function)
    except _PILLOW_ERRORS as error:
        raise ImageDecodeError(_describe_error(error)) from None


@contextmanager
def _disable_pillow_pixel_limit() -> Iterator[None]:
    with _PIXEL_LIMIT_LOCK:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _open_and_apply[Result](path: str, function: Callable[[Image.Image], Result]) -> Result:
    try:
        with _open_image(path) as image:
            _check_pixel_count(image)
            return function(image)
    except (ValueError, SyntaxError, Image.UnidentifiedImageError):
        if not is_png(path):
            raise
    # A text chunk may follow the pixel data, so Pillow can reject it as late as in `function`.
    with open_png_without_text(path) as image:
        _check_pixel_count(image)
        return function(image)


def _open_image(path: str) -> Image.Image:
    try:
        return Image.open(path, formats=_PILLOW_FORMATS)
    except Image.UnidentifiedImageError:
        with Path(path).open("rb") as file:
            if file.read(12)[8:] not in _HEIF_BRANDS:
                raise
    try:
        from pillow_heif import HeifImageFile  # registering it with Pillow would affect the host program
    except ImportError:
        raise ValueError("decoding HEIC requires pillow-heif (pip install pillow-heif)") from None
    image: Image.Image = HeifImageFile(path)
    return image


def _check_pixel_count(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width} x {image.height} px exceeds the limit of {MAX_PIXELS // 10**6} megapixels")


def _describe_error(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return MISSING_REASON
    if isinstance(error, MemoryError):
        return "out of memory while decoding"
    if isinstance(error, Image.UnidentifiedImageError):
        return "not an image, or corrupt"
    return str(error)


def read_exif(path: str) -> Image.Exif:
    """Return the image's EXIF tags, which are empty if it has none or cannot be read."""
    try:
        return _process_image(path, _parse_exif)
    except ImageDecodeError:
        return Image.Exif()


def _parse_exif(image: Image.Image) -> Image.Exif:
    try:
        exif = image.getexif()
        exif.get(ExifTags.Base.Orientation)  # values are parsed lazily, so this raises if the tag is corrupt
        if image.format == "TIFF":  # these are read from the file, which is about to be closed
            exif.get_ifd(ExifTags.IFD.Exif)
            exif.get_ifd(ExifTags.IFD.GPSInfo)
    except (*_PILLOW_ERRORS, TypeError, LookupError):
        return Image.Exif()
    return exif


def get_header_error(path: str) -> str | None:
    """Return the reason if the image is missing or its header is invalid, or else None. No pixels are decoded."""
    try:
        if _scan_jpeg_header(path) is None:
            _process_image(path, lambda image: image.size)
    except (OSError, ValueError, ImageDecodeError) as error:
        return _describe_error(error)
    return None


def needs_color_conversion(path: str) -> bool:
    """Return True if `decode_image` converts the image from a profile other than sRGB. Only the header is read.

    The caches key such images differently, because an entry under the plain key holds unconverted pixels.
    """
    try:
        markers = _scan_jpeg_header(path)
        if markers is not None and _JPEG_APP2 not in markers:
            return False
        return _process_image(path, get_srgb_transform) is not None
    except (OSError, ValueError, ImageDecodeError):
        return False


def _scan_jpeg_header(path: str) -> set[int] | None:
    """Return the markers before the pixel data, or None unless the file is an 8-bit JPEG within `MAX_PIXELS`.

    Pillow also parses the EXIF block, which takes ten times as long.
    """
    markers: set[int] = set()
    with open(path, "rb") as file:  # noqa: PTH123 - constructing 400,000 Paths is slow
        if file.read(2) != _JPEG_START_OF_IMAGE:
            return None
        while len(segment := file.read(9)) == 9:
            # The last three fields are valid only in a start-of-frame segment.
            marker, length, bit_depth, height, width = struct.unpack(">HHBHH", segment)
            if marker == _JPEG_START_OF_SCAN:
                return None if markers.isdisjoint(_JPEG_START_OF_FRAME) else markers
            if marker < 0xFFC0:
                return None
            if marker in _JPEG_START_OF_FRAME and not (bit_depth == 8 and 0 < width * height <= MAX_PIXELS):
                return None
            markers.add(marker)
            file.seek(length - 7, io.SEEK_CUR)
    return None


def exceeds_unreadable_limit(unreadable_count: int, total_count: int) -> bool:
    """Return True above `MAX_UNREADABLE_FRACTION`. A small set may have a few more, up to half of its images."""
    always_allowed_count = min(_ALWAYS_ALLOWED_UNREADABLE_COUNT, total_count / 2)
    return unreadable_count > max(MAX_UNREADABLE_FRACTION * total_count, always_allowed_count)


def check_unreadable_limit(errors: Mapping[str, str], total_count: int) -> None:
    """Raise UserError if too many of `total_count` images are unreadable. `errors` maps their paths to the reasons."""
    if exceeds_unreadable_limit(len(errors), total_count):
        examples = "".join(f"\n  {path}: {reason}" for path, reason in list(errors.items())[:10])
        raise UserError(
            f"{len(errors)} of {total_count} images cannot be read, which exceeds the limit of "
            f"{MAX_UNREADABLE_FRACTION:.0%}. Check that the download is complete; `fungiclef check` lists them."
            f"{examples}"
        )


def downscale_image(image: np.ndarray, max_size: int) -> np.ndarray:
    """Return `image` with a shorter edge of at most `max_size`, at the same aspect ratio."""
    height, width = image.shape[:2]
    scale = max_size / min(height, width)
    if scale >= 1:
        return image
    target_width = round(width * scale)
    target_height = round(height * scale)
    if scale > 1 / 4:
        # INTER_AREA is fast only at integer ratios. Resizing to 2x first is as accurate, in 40% of the time.
        image = cv2.resize(image, (2 * target_width, 2 * target_height), interpolation=cv2.INTER_LINEAR)
    return _resize_image(image, target_width, target_height)


def resize_center_crop(image: np.ndarray, size: int) -> np.ndarray:
    """Return the largest centered square of `image`, resized to `(size, size, 3)`."""
    height, width = image.shape[:2]
    crop_size = min(height, width)
    top = (height - crop_size) // 2
    left = (width - crop_size) // 2
    return _resize_image(image[top : top + crop_size, left : left + crop_size], size, size)


def _resize_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    is_downscaling = width < image.shape[1]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_CUBIC)


def load_cached_image(path: str, max_size: int) -> np.ndarray:
    """Return the image with a shorter edge of at most `max_size`, through a JPEG cache outside the data directory.

    The pixels are identical on a cache hit, on a miss, and when the disk is too full to store the entry.

    Raises:
        ImageDecodeError: See `decode_image`.
    """
    try:
        key = compute_stat_digest(path)
    except OSError:
        raise ImageDecodeError(MISSING_REASON) from None
    suffix = "-srgb" if needs_color_conversion(path) else ""  # the plain key may hold unconverted pixels
    cache_directory = get_cache_directory() / f"shrunk-{max_size}-q{_CACHE_JPEG_QUALITY}"
    cache_path = cache_directory / key[:2] / f"{key}{suffix}.jpg"
    cached_image = _read_cache_entry(cache_path)
    if cached_image is not None:
        return cached_image

    image = decode_image(path, max_size)
    if min(image.shape[:2]) <= max_size:
        return image
    bgr_image = cv2.cvtColor(downscale_image(image, max_size), cv2.COLOR_RGB2BGR)
    _, encoded = cv2.imencode(".jpg", bgr_image, [cv2.IMWRITE_JPEG_QUALITY, _CACHE_JPEG_QUALITY])
    write_cache_file(cache_path, encoded.tobytes())
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))


def _read_cache_entry(path: Path) -> np.ndarray | None:
    """Return None if the entry is missing or corrupt, as it can be after a power failure."""
    try:
        encoded = np.fromfile(path, np.uint8)
    except OSError:
        return None
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB) if len(encoded) else None
