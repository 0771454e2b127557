"""Photos as arrays, through Pillow (the `images` extra)."""

import contextlib
import os
import threading
from collections.abc import Generator
from typing import IO, Any

import numpy as np

from ..errors import ValidationError
from ..memory.info import Array
from .extras import require

#: Names that cameras, phones and scanners give to what Pillow reads, in lower case.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".webp", ".avif", ".gif"}
    | {".tif", ".tiff", ".bmp", ".tga", ".pbm", ".pgm", ".ppm", ".pnm"}
)

# EXIF and TIFF tags, and their values.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _ORIENTATION, _SAMPLE_FORMAT = 258, 262, 274, 339
_WHITE_IS_ZERO, _SIGNED = 0, 2
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}

#: Pillow's own limit on pixels, then those of the calls under way. The lock guards it.
_limits: list[Any] = []
_limits_lock = threading.Lock()


def read_image(
    file: str | os.PathLike[str] | IO[bytes],
    mode: str | None = "RGB",
    *,
    formats: tuple[str, ...] | None = None,
    max_pixels: int = 1 << 28,
) -> Array:
    """The first picture in a file, the way up that its EXIF data says.

    `mode` is one of Pillow's: "RGB" gives height x width x 3 bytes, whatever the file holds. `None`
    keeps the file's channels and depth, but looks up a palette. For files from strangers, limit
    `formats` and `max_pixels`. Pillow's own errors pass through.
    """
    pillow = require("PIL.Image", "images")
    with contextlib.ExitStack() as stack:
        if isinstance(file, str | bytes | os.PathLike):
            # Given a name, Pillow maps an uncompressed TIFF, and scrambles one that is turned.
            file = stack.enter_context(open(file, "rb"))
        try:
            with _allowing(pillow, max_pixels):
                stored = stack.enter_context(pillow.open(file, formats=formats))
        except pillow.DecompressionBombError:
            raise ValidationError(f"the image has more than {max_pixels:,} pixels") from None
        if (pixels := stored.width * stored.height) > max_pixels:
            raise ValidationError(
                f"the image has {stored.width} x {stored.height} pixels, more than {max_pixels:,}"
            )
        with _allowing(pillow, pixels):
            stored.load()
        image = stored.transpose(pillow.Transpose[turn]) if (turn := _turn_of(stored)) else stored
        if image.mode in ("P", "PA"):  # to RGBA, if there is any transparency
            image = image.convert("RGBA" if image.mode == "PA" else None)
        if mode is not None and image.mode[0] in "IF":  # Pillow would clip these, not scale them
            image = pillow.fromarray(_grey_bytes(np.asarray(image), stored))
        return np.asarray(image if mode in (None, image.mode) else image.convert(mode))


@contextlib.contextmanager
def _allowing(pillow: Any, pixels: int) -> Generator[None]:
    """Raises Pillow's limit to `pixels` meanwhile. It has only the one, for the whole process."""
    with _limits_lock:
        _limits[:] = [*(_limits or [pillow.MAX_IMAGE_PIXELS]), pixels]
        pillow.MAX_IMAGE_PIXELS = _limits[0] and max(_limits)
    try:
        yield
    finally:
        with _limits_lock:
            del _limits[_limits.index(pixels, 1)]
            pillow.MAX_IMAGE_PIXELS = _limits[0] and max(_limits)
            if len(_limits) == 1:
                _limits.clear()


def _turn_of(image: Any) -> str | None:
    """`ImageOps.exif_transpose` also rewrites all the other tags, and fails on any odd one."""
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION))
    except Exception:  # viewers show a picture with unreadable EXIF data as it is stored
        return None


def _grey_bytes(values: Array, stored: Any) -> Array:
    """Deep grey values as bytes, from black to white over the range of the file's own depth."""
    tags = getattr(stored, "tag_v2", {})
    is_signed = _SIGNED in tags.get(_SAMPLE_FORMAT, ())
    is_16_bit = values.itemsize == 2 or stored.format in ("PNG", "PPM")
    (bits, *_) = tags.get(_BITS_PER_SAMPLE, [16 if is_16_bit else None])
    if values.dtype.kind == "f" and np.all((values >= 0) & (values <= 1)):
        grey = np.rint(values * 255).astype(np.uint8)
    elif values.dtype.kind != "f" and bits and not (is_signed and bits == 32):
        grey = ((values >> (bits - 8)) + 128 * is_signed).astype(np.uint8)
    else:
        raise ValidationError(
            f"its {values.dtype} values have no fixed range from black to white: read it as stored"
        )
    return 255 - grey if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else grey
