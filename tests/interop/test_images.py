import io
import struct

import numpy as np
import pytest
from PIL import Image

import treadle as td
from treadle.interop.images import read_image

GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 11
UPRIGHT = {
    1: GREY,
    2: GREY[:, ::-1],
    3: GREY[::-1, ::-1],
    4: GREY[::-1],
    5: GREY.T,
    6: np.rot90(GREY, -1),
    7: GREY[::-1, ::-1].T,
    8: np.rot90(GREY),
}


def directory(*entries):
    """A TIFF header and its tags, each of which is a number, a type, a count and four bytes."""
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in sorted(entries))
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)


def number(tag, value):
    return tag, 3, 1, struct.pack("<H", value)


def tiff(data, bits, photometric=1, sample_format=1):
    tags = {256: 6, 257: 4, 258: bits, 262: photometric, 279: len(data), 339: sample_format}
    tags[273] = 14 + 12 * (len(tags) + 1)
    return directory(*(number(*each) for each in tags.items())) + bytes(data)


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("orientation", UPRIGHT)
@pytest.mark.parametrize("name", ["a.tif", "a.png"])
@pytest.mark.parametrize("pixels", [GREY, GREY * np.uint16(257)], ids=["8 bits", "16 bits"])
def test_a_picture_is_turned_once(tmp_path, name, orientation, pixels):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(pixels).save(tmp_path / name, exif=exif)
    assert np.array_equal(read_image(tmp_path / name, "L"), UPRIGHT[orientation])


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "shape"),
    [
        (directory(number(274, 6), (282, 2, 3, b"72\0\0")), (6, 4)),
        (directory(number(274, 8), (34665, 4, 1, b"\xff" * 4)), (6, 4)),
        (directory((274, 2, 3, b"up\0\0")), (4, 6)),
        (b"not EXIF data at all", (4, 6)),
        (directory(number(274, 6))[:12], (4, 6)),
    ],
    ids=["resolution as text", "wild pointer", "orientation as text", "junk", "cut short"],
)
def test_no_other_tag_matters(format, exif, shape):
    file = saved(Image.fromarray(GREY), format, exif=b"Exif\0\0" + exif)
    assert read_image(file, "L").shape == shape


def packed_12_bits(values):
    return bytes.fromhex("".join(f"{value:03x}" for value in values.ravel()))


DEEP = {
    "16-bit PGM": b"P5 6 4 65535\n" + (GREY * np.uint16(257)).astype(">u2").tobytes(),
    "10-bit PGM": b"P5 6 4 1020\n" + (GREY * np.uint16(4)).astype(">u2").tobytes(),
    "plain PGM": b"P2 6 4 510\n" + " ".join(str(2 * int(each)) for each in GREY.flat).encode(),
    "12-bit TIFF": tiff(packed_12_bits(GREY * np.uint16(16)), 12),
    "white is zero": tiff(((255 - GREY) * np.uint16(257)).tobytes(), 16, photometric=0),
    "signed TIFF": tiff(((GREY.astype("i2") - 128) * 256).tobytes(), 16, sample_format=2),
    "32-bit TIFF": tiff((GREY * np.uint32(0x01010101)).tobytes(), 32),
    "float TIFF": tiff((GREY / np.float32(255)).tobytes(), 32, sample_format=3),
}


@pytest.mark.parametrize("kind", DEEP)
def test_grey_of_any_depth_runs_from_black_to_white(kind):
    assert np.array_equal(read_image(io.BytesIO(DEEP[kind])), np.dstack([GREY] * 3))


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_measurements_are_read_only_as_stored(dtype):
    file = saved(Image.fromarray(GREY.astype(dtype)), "TIFF")
    with pytest.raises(td.ValidationError, match="as stored"):
        read_image(file)
    assert np.array_equal(read_image(file, None), GREY)


def test_a_palette_with_alpha_is_looked_up():
    image = Image.frombytes("PA", (2, 1), bytes([1, 200, 0, 100]))
    image.putpalette([10, 20, 30, 40, 50, 60])
    pixels = read_image(saved(image, "TIFF"), None)
    assert pixels.tolist() == [[[40, 50, 60, 200], [10, 20, 30, 100]]]


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_max_pixels_is_the_only_limit(monkeypatch, recwarn, format):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5)
    file = saved(Image.fromarray(GREY), format)
    assert np.array_equal(read_image(file, "L", max_pixels=24), GREY) and not recwarn
    for limit in 23, 6:
        with pytest.raises(td.ValidationError, match=f"more than {limit}"):
            read_image(file, max_pixels=limit)
    assert Image.MAX_IMAGE_PIXELS == 5
