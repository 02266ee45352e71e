import shutil
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageOps

from fungiclef.data import image_io
from fungiclef.data.image_io import (
    ImageDecodeError,
    decode_image,
    downscale_image,
    get_header_error,
    load_cached_image,
    read_exif,
)


@pytest.fixture
def image_path(tmp_path):
    """A path as a string. Several tests save other formats under its .jpg suffix."""
    return str(tmp_path / "image.jpg")


def create_smooth_image(width=120, height=80):
    coarse_pixels = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse_pixels).resize((width, height), Image.Resampling.BICUBIC)


def compute_mean_error(pixels, expected_image):
    assert pixels.shape == (expected_image.height, expected_image.width, 3)
    return np.abs(pixels.astype(int) - np.asarray(expected_image.convert("RGB"))).mean()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, image_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    create_smooth_image().save(image_path, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(image_path))
    assert compute_mean_error(decode_image(image_path, 80), expected) == 0


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("RGB", "WEBP"), ("RGB", "TIFF")],
)
def test_every_mode_and_format_decodes_to_rgb_regardless_of_the_suffix(mode, file_format, tmp_path):
    image = create_smooth_image().convert(mode)
    path = tmp_path / "rørhat 菌.jpg"
    options = {} if file_format == "TIFF" else {"quality": 95}
    image.save(path, file_format, **options)
    assert compute_mean_error(decode_image(str(path), 80), image) < 4


def test_16_bit_grayscale_is_scaled_to_8_bits(image_path):
    grayscale = create_smooth_image().convert("L")
    Image.fromarray(np.asarray(grayscale).astype(np.uint16) * 257).save(image_path, "PNG")
    assert compute_mean_error(decode_image(image_path, 80), grayscale) == 0


def test_transparent_pixels_become_white(image_path):
    Image.new("RGBA", (8, 8)).save(image_path, "PNG")
    assert (decode_image(image_path, 8) == 255).all()


def test_truncated_jpeg_returns_its_decodable_rows(tmp_path):
    path = tmp_path / "image.jpg"
    image = create_smooth_image(400, 400)
    image.save(path)
    content = path.read_bytes()

    path.write_bytes(content[: len(content) * 3 // 4])
    pixels = decode_image(str(path), 400)
    assert 200 < len(pixels) < 400
    assert compute_mean_error(pixels[:200], image.crop((0, 0, 400, 200))) < 4

    path.write_bytes(content[: len(content) // 8])
    with pytest.raises(ImageDecodeError, match="25%"):
        decode_image(str(path), 400)


def test_large_jpeg_decodes_at_reduced_resolution(image_path):
    create_smooth_image(9248, 4000).save(image_path)
    pixels = decode_image(image_path, 438)
    assert pixels.shape == (500, 1156, 3)
    assert compute_mean_error(downscale_image(pixels, 438), Image.open(image_path).resize((1013, 438))) < 2


def test_image_above_the_pixel_limit_is_rejected_from_its_header(tmp_path):
    path = tmp_path / "image.png"
    create_smooth_image().save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 60_000, 60_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(ImageDecodeError, match=r"60000.*500"):
        decode_image(str(path), 64)


@pytest.mark.parametrize("file_format", ["AVIF", "HEIC"])
def test_avif_and_heic_decode_with_their_exif(file_format, image_path):
    image = create_smooth_image()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Model] = "phone"
    if file_format == "AVIF":
        image.save(image_path, file_format, exif=exif, quality=95)
    else:
        pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(image_path, exif=exif.tobytes(), quality=95)
    assert get_header_error(image_path) is None
    assert read_exif(image_path)[ExifTags.Base.Model] == "phone"
    assert compute_mean_error(decode_image(image_path, 80), image.transpose(Image.Transpose.ROTATE_270)) < 4


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif_block", [b"not a TIFF header", b"II*\0", b"II*\0\x08\0\0\0\xff\xff"])
def test_corrupt_exif_block_is_ignored(exif_block, file_format, image_path):
    image = create_smooth_image()
    image.save(image_path, file_format, exif=b"Exif\0\0" + exif_block, dpi=(72, 72), quality=95)
    assert compute_mean_error(decode_image(image_path, 80), image) < 4
    assert not read_exif(image_path)


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "JPEG"])
def test_pillow_pixel_limit_is_bypassed_and_restored(file_format, image_path, monkeypatch):
    assert Image.MAX_IMAGE_PIXELS
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    image = create_smooth_image()
    image.save(image_path, file_format)
    assert get_header_error(image_path) is None
    assert compute_mean_error(decode_image(image_path, 80), image) < 4
    assert Image.MAX_IMAGE_PIXELS == 100


def test_conversion_in_strips_matches_a_full_conversion(image_path, monkeypatch):
    monkeypatch.setattr(image_io, "_MIN_PIXELS_FOR_STRIPS", 10**6)
    image = create_smooth_image(2000, 1900)
    image.convert("RGBA").save(image_path, "TIFF")
    assert compute_mean_error(decode_image(image_path, 64), image.reduce(2)) == 0


@pytest.mark.parametrize("progressive", [False, True])
def test_header_check_accepts_a_valid_jpeg_and_rejects_corrupt_ones(progressive, tmp_path):
    path = tmp_path / "image.jpg"
    Image.new("RGB", (321, 123)).save(path, progressive=progressive, comment=b"x" * 20_000)
    content = path.read_bytes()
    assert get_header_error(str(path)) is None
    for corrupt_content in (content[:10_000], content[:20] + bytes(len(content))):
        path.write_bytes(corrupt_content)
        assert get_header_error(str(path))
    path.write_bytes(content.replace(struct.pack(">HH", 123, 321), struct.pack(">HH", 60_000, 60_000)))
    assert "60000" in get_header_error(str(path))


@pytest.mark.parametrize("max_size", [250, 160, 90, 70])
def test_downscaling_is_close_to_area_interpolation(max_size):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(100, 140, 3), dtype=np.uint8))
    pixels = np.asarray(noise.resize((420, 300), Image.Resampling.BICUBIC))
    actual = downscale_image(pixels, max_size)
    expected = cv2.resize(pixels, actual.shape[1::-1], interpolation=cv2.INTER_AREA)
    assert compute_mean_error(actual, Image.fromarray(expected)) < 3


def test_cache_recovers_from_a_corrupt_entry_and_tracks_the_source(image_path, tmp_path, monkeypatch):
    monkeypatch.setenv("FUNGICLEF_CACHE", str(tmp_path / "cache"))
    create_smooth_image(600, 400).save(image_path)
    expected = load_cached_image(image_path, 64)
    assert compute_mean_error(expected, create_smooth_image(96, 64)) < 4
    np.testing.assert_array_equal(load_cached_image(image_path, 64), expected)

    (entry_path,) = (tmp_path / "cache").rglob("*.jpg")
    entry_path.write_bytes(entry_path.read_bytes()[:900])
    np.testing.assert_array_equal(load_cached_image(image_path, 64), expected)

    assert load_cached_image(image_path, 32).shape == (32, 48, 3)
    create_smooth_image(400, 600).save(image_path)
    assert load_cached_image(image_path, 64).shape == (96, 64, 3)


def test_cache_does_not_write_to_a_nearly_full_disk(image_path, tmp_path, monkeypatch):
    create_smooth_image(600, 400).save(image_path)
    expected = load_cached_image(image_path, 64)
    monkeypatch.setenv("FUNGICLEF_CACHE", str(tmp_path / "cache"))
    disk_usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage)
    np.testing.assert_array_equal(load_cached_image(image_path, 64), expected)
    assert not list((tmp_path / "cache").rglob("*.jpg"))
