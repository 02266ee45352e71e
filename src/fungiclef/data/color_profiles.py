"""Embedded color profiles: transforms to sRGB, and PNGs whose profile or text chunks Pillow rejects."""

import io
import itertools
import re
import struct
import zlib
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms

# The many sRGB profiles in circulation differ by rounding, which stays below this mean error (of 255).
MAX_SRGB_MEAN_ERROR = 1.0
MAX_PROFILE_BYTES = 64 << 20

_NCLX_BOX = re.compile(rb"colrnclx(..)(..)", re.DOTALL)
_AVIF_HEADER_BYTES = 1 << 16

# The XYZ values of red, green and blue, adapted to D50, by the code of the primaries in ITU-T H.273.
_PRIMARIES_BT709 = 1
_COLORANTS = {
    _PRIMARIES_BT709: ((0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1430, 0.0606, 0.7139)),
    9: ((0.6735, 0.2790, -0.0019), (0.1657, 0.6753, 0.0300), (0.1250, 0.0457, 0.7968)),  # BT.2020
    12: ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)),  # Display P3
}
_D50_WHITE_POINT = (0.9642, 1.0, 0.8249)
# Transfer characteristics in H.273.
_TRANSFER_LINEAR = 8
_TRANSFER_PQ = 16
_TRANSFER_HLG = 18
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_TEXT_CHUNK_TYPES = (b"tEXt", b"zTXt", b"iTXt")
_PNG_EXIF_KEYWORD = b"Raw profile type exif\0"  # ImageMagick stores the orientation in this text chunk


def get_srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if the profile of `image` is absent, invalid or equivalent to sRGB.

    The transform's `input_mode` is L, RGB or CMYK. No pixels are decoded.
    """
    profile = image.info.get("icc_profile")
    if not profile:
        nclx_codes = _read_nclx(image)
        profile = _build_icc_profile(*nclx_codes) if nclx_codes else None
    if not profile or not isinstance(profile, bytes):
        return None
    return _build_transform(profile, image.mode == "CMYK", Image.getmodebase(image.mode) == "L")


@lru_cache(maxsize=32)
def _build_transform(profile: bytes, is_cmyk: bool, is_grayscale: bool) -> ImageCms.ImageCmsTransform | None:
    color_space = profile[16:20]
    if is_cmyk:
        input_mode = "CMYK"
    elif is_grayscale and color_space == b"GRAY":
        input_mode = "L"
    else:
        input_mode = "RGB"
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), input_mode, "RGB")
    except ImageCms.PyCMSError:  # a corrupt profile, or one for another color space
        return None
    return transform if is_cmyk or not _is_identity(transform) else None


def _is_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    color_grid = np.array([list(itertools.product(range(0, 256, 17), repeat=3))], np.uint8)
    test_image = Image.fromarray(color_grid).convert(transform.input_mode)
    errors = np.asarray(transform.apply(test_image), int) - np.asarray(test_image.convert("RGB"))
    return bool(np.abs(errors).mean() < MAX_SRGB_MEAN_ERROR)


def _read_nclx(image: Image.Image) -> tuple[int, int] | None:
    """Return the H.273 codes of the primaries and the transfer characteristics of a HEIF or AVIF image."""
    nclx = image.info.get("nclx_profile")
    if nclx:
        return nclx["color_primaries"], nclx["transfer_characteristics"]
    if image.format != "AVIF":
        return None
    with open(image.filename, "rb") as file:  # type: ignore[attr-defined]  # noqa: PTH123
        box = _NCLX_BOX.search(file.read(_AVIF_HEADER_BYTES))  # Pillow does not expose this box
    return (int.from_bytes(box[1]), int.from_bytes(box[2])) if box else None


@cache
def _build_icc_profile(primaries: int, transfer: int) -> bytes:
    """Return the ICC v2 matrix/TRC profile of an nclx box. Primaries not in `_COLORANTS` are treated as BT.709."""
    linear = _linearize_signal(np.linspace(0, 1, 1024), transfer)
    curve_points = np.rint(65535 * linear.clip(0, 1)).astype(">u2")
    curve = struct.pack(">4s4xI", b"curv", len(curve_points)) + curve_points.tobytes()
    colorants = _COLORANTS.get(primaries, _COLORANTS[_PRIMARIES_BT709])
    white_point = _pack_xyz(_D50_WHITE_POINT)
    tags = {b"wtpt": b"XYZ \0\0\0\0" + white_point}
    for channel, colorant in zip((b"r", b"g", b"b"), colorants, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + _pack_xyz(colorant)
        tags[channel + b"TRC"] = curve

    tag_table = struct.pack(">I", len(tags))
    offset = 128 + 4 + 12 * len(tags)  # header, tag count, tag entries
    for signature, content in tags.items():
        tag_table += struct.pack(">4sII", signature, offset, len(content))
        offset += len(content)
    header = struct.pack(">I4xI12s12x4s28x12s48x", offset, 0x02100000, b"mntrRGB XYZ ", b"acsp", white_point)
    return header + tag_table + b"".join(tags.values())


def _pack_xyz(xyz: tuple[float, float, float]) -> bytes:
    return struct.pack(">3i", *(round(65536 * value) for value in xyz))


def _linearize_signal(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Return the linear light of `signal`, with diffuse white at 1. Other SDR curves are treated as sRGB's."""
    if transfer == _TRANSFER_LINEAR:
        return signal
    if transfer == _TRANSFER_PQ:  # the EOTF of ITU-R BT.2100
        root = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        return np.asarray(nits / _REFERENCE_WHITE_NITS)
    if transfer == _TRANSFER_HLG:  # the inverse OETF of BT.2100, then the system gamma of a 1,000-nit display
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return 1000 * scene**1.2 / _REFERENCE_WHITE_NITS
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def is_png(path: str) -> bool:
    with Path(path).open("rb") as file:
        return file.read(len(_PNG_SIGNATURE)) == _PNG_SIGNATURE


def open_png_without_text(path: str) -> Image.Image:
    """Open a PNG whose ICC profile or text chunks Pillow rejects as oversized or corrupt.

    The text chunks are dropped, and the profile is decompressed here. Raising `PngImagePlugin.MAX_TEXT_CHUNK` instead
    would change the limit for the host program too.
    """
    content = Path(path).read_bytes()
    kept_chunks = [_PNG_SIGNATURE]
    profile = None
    offset = len(_PNG_SIGNATURE)
    while offset + 8 <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        chunk = content[offset : offset + length + 12]
        payload = chunk[8:-4]
        if chunk_type == b"iCCP":
            with suppress(zlib.error):
                compressed = payload.partition(b"\0")[2][1:]  # after the name and the compression method
                profile = zlib.decompressobj().decompress(compressed, MAX_PROFILE_BYTES)
        elif chunk_type not in _PNG_TEXT_CHUNK_TYPES or payload.startswith(_PNG_EXIF_KEYWORD):
            kept_chunks.append(chunk)
        offset += len(chunk)
    image = Image.open(io.BytesIO(b"".join(kept_chunks)), formats=["PNG"])
    image.info["icc_profile"] = profile
    return image
