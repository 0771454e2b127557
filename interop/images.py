"""Photos as arrays, through Pillow (the `images` extra)."""

import os
from typing import IO

import numpy as np

from ..errors import ValidationError
from ..memory.info import Array
from .extras import require

#: Names that cameras, phones and scanners give to what Pillow reads, in lower case.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".webp", ".avif", ".gif"}
    | {".tif", ".tiff", ".bmp", ".tga", ".pbm", ".pgm", ".ppm", ".pnm"}
)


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
    pillow, operations = require("PIL.Image", "images"), require("PIL.ImageOps", "images")
    with pillow.open(file, formats=formats) as image:
        if image.width * image.height > max_pixels:
            raise ValidationError(
                f"the image has {image.width} x {image.height} pixels, more than {max_pixels:,}"
            )
        operations.exif_transpose(image, in_place=True)
        if mode is None:
            return np.asarray(image.convert() if image.mode == "P" else image)
        if image.mode in ("I", "F"):
            raise ValidationError(f"its 32-bit values have no fixed range to convert to {mode}")
        if image.mode.startswith("I;16"):  # Pillow would clip these at 255, not scale them
            image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode == "P":  # by way of RGBA, if the palette has transparency
            image = image.convert()
        return np.asarray(image if image.mode == mode else image.convert(mode))
