"""Embedded color profiles, oversized PNG chunks, and HEIC without its decoder."""

import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from fungiclef.data.image_io import (
    ImageDecodeError,
    decode_image,
    get_header_error,
    load_cached_image,
    needs_color_conversion,
)
from fungiclef.io import compute_stat_digest, get_cache_directory

# One color, in the coordinates of both color spaces.
P3_COLOR = (185, 71, 50)
SRGB_COLOR = (200, 60, 40)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def pack_fixed_point(*values):
    return b"".join(struct.pack(">i", round(65536 * value)) for value in values)


def build_profile(signature, tags):
    offset = 132 + 12 * len(tags)
    tag_entries = b""
    for name, content in tags.items():
        tag_entries += struct.pack(">4sII", name, offset, len(content))
        offset += len(content)
    header = struct.pack(">I4xI12s12x4s28x", offset, 0x02100000, signature, b"acsp")
    header += pack_fixed_point(0.9642, 1, 0.8249)  # D50
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + tag_entries + b"".join(tags.values())


def build_p3_profile(padding_bytes=0):
    curve = b"para\0\0\0\0\0\3\0\0" + pack_fixed_point(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
    colorants = {b"r": (0.5151, 0.2412, -0.0011), b"g": (0.292, 0.6922, 0.0419), b"b": (0.1571, 0.0666, 0.7841)}
    tags = {channel + b"XYZ": b"XYZ \0\0\0\0" + pack_fixed_point(*xyz) for channel, xyz in colorants.items()}
    tags |= {channel + b"TRC": curve for channel in colorants}
    return build_profile(b"mntrRGB XYZ ", tags | {b"priv": bytes(8 + padding_bytes)})


def save_image(path, color=P3_COLOR, mode="RGB", size=(64, 48), **options):
    image = Image.new(mode, size, color)
    if path.suffix == ".heic":
        pillow_heif.from_pillow(image).save(path, quality=95, **options)
    else:
        image.save(path, quality=95, **options)
    return str(path)


def insert_png_chunk(path, chunk_type, payload, next_chunk_type):
    content = path.read_bytes()
    offset = content.index(next_chunk_type) - 4
    chunk = struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))
    path.write_bytes(content[:offset] + chunk + content[offset:])


def assert_color(path, expected):
    np.testing.assert_allclose(decode_image(str(path), 32).mean((0, 1)), expected, atol=3)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif", "heic"])
def test_display_p3_is_converted_to_srgb(tmp_path, suffix):
    path = save_image(tmp_path / f"a.{suffix}", icc_profile=build_p3_profile())
    assert_color(path, SRGB_COLOR)
    assert needs_color_conversion(path)


@pytest.mark.parametrize("suffix", ["avif", "heic"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "color", "expected"),
    [
        (1, 13, P3_COLOR, P3_COLOR),
        (12, 13, P3_COLOR, SRGB_COLOR),
        (9, 16, (97, 97, 97), (100, 100, 100)),  # BT.2408: a signal of 38% is 26 nits in both PQ and HLG
        (9, 18, (97, 97, 97), (100, 100, 100)),
    ],
)
def test_nclx_is_converted_to_srgb(tmp_path, suffix, primaries, transfer, color, expected):
    path = tmp_path / f"a.{suffix}"
    save_image(path, color, save_nclx_profile=True)
    prefix, box_type, remainder = path.read_bytes().partition(b"colrnclx")
    path.write_bytes(prefix + box_type + struct.pack(">HH", primaries, transfer) + remainder[4:])
    assert_color(path, expected)
    assert needs_color_conversion(str(path)) == (color != expected)


def test_grayscale_profile_is_applied(tmp_path):
    linear_profile = build_profile(b"mntrGRAYXYZ ", {b"kTRC": b"curv" + bytes(8)})
    assert_color(save_image(tmp_path / "a.jpg", 128, "L", icc_profile=linear_profile), (188, 188, 188))


def test_cmyk_profile_is_applied(tmp_path):
    identity = bytes(range(256))
    lightness = [255, 0, *[128, 0] * 7]  # paper is white, black ink is black, and any other ink is L* = 50
    grid = b"".join(bytes([value, 128, 128]) for value in lightness)
    table = b"mft1\0\0\0\0\4\3\2\0" + pack_fixed_point(*np.eye(3).flat) + identity * 4 + grid + identity * 3
    profile = build_profile(b"prtrCMYKLab ", {b"A2B0": table})
    path = save_image(tmp_path / "a.jpg", (0, 255, 255, 0), "CMYK", icc_profile=profile)
    assert_color(path, (119, 119, 119))


def test_transparency_stays_white_and_large_images_are_reduced_first(tmp_path):
    path = save_image(tmp_path / "a.png", (*P3_COLOR, 0), "RGBA", (1900, 1900), icc_profile=build_p3_profile())
    pixels = decode_image(path, 400)
    assert pixels.shape == (950, 950, 3)
    assert (pixels == 255).all()


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("profile", [None, SRGB_PROFILE, b"corrupt", build_p3_profile()[:200]], ids=range(4))
def test_absent_srgb_and_corrupt_profiles_leave_pixels_unchanged(tmp_path, suffix, profile):
    path = tmp_path / f"a.{suffix}"
    pixels = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, icc_profile=profile)
    with Image.open(path) as image:
        np.testing.assert_array_equal(decode_image(str(path), 32), image)
    assert not needs_color_conversion(str(path))


@pytest.mark.parametrize(
    ("chunk_type", "payload", "next_chunk_type", "expected"),
    [
        (b"iCCP", b"P3\0\0" + zlib.compress(build_p3_profile(1_500_000)), b"IDAT", SRGB_COLOR),
        (b"iCCP", b"P3\0\7corrupt", b"IDAT", P3_COLOR),
        (b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2_000_000)), b"IDAT", P3_COLOR),
        (b"iTXt", b"Comment\0\1\0\0\0" + zlib.compress(bytes(2_000_000)), b"IEND", P3_COLOR),
    ],
    ids=["large profile", "corrupt profile", "large text", "large trailing text"],
)
def test_png_with_rejected_metadata_is_decoded(tmp_path, chunk_type, payload, next_chunk_type, expected):
    path = tmp_path / "a.png"
    original_limit = PngImagePlugin.MAX_TEXT_CHUNK
    save_image(path)
    insert_png_chunk(path, chunk_type, payload, next_chunk_type)
    assert get_header_error(str(path)) is None
    assert_color(path, expected)
    assert original_limit == PngImagePlugin.MAX_TEXT_CHUNK


def test_heic_without_pillow_heif_names_the_package(tmp_path, monkeypatch):
    path = save_image(tmp_path / "a.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "pillow-heif" in get_header_error(path)
    with pytest.raises(ImageDecodeError, match="pillow-heif"):
        decode_image(path, 32)


@pytest.mark.parametrize(
    ("profile", "expected"), [(build_p3_profile(), SRGB_COLOR), (SRGB_PROFILE, (0, 0, 0))], ids=["P3", "sRGB"]
)
def test_image_cache_entry_under_the_plain_key_serves_only_unconverted_images(tmp_path, profile, expected):
    path = save_image(tmp_path / "a.jpg", icc_profile=profile)
    key = compute_stat_digest(path)
    entry_path = get_cache_directory() / "shrunk-32-q92" / key[:2] / f"{key}.jpg"
    entry_path.parent.mkdir(parents=True, exist_ok=True)
    save_image(entry_path, (0, 0, 0))
    np.testing.assert_allclose(load_cached_image(path, 32).mean((0, 1)), expected, atol=4)
