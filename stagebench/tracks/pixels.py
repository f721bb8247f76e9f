"""An image as it is displayed, as floats of the shape [channels, height, width]."""

from typing import IO

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

Size = tuple[int, int]  # height and width

# Some of Pillow's other formats start an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".pbm",
)


def decode(file: IO[bytes], size: Size | None) -> np.ndarray:
    with Image.open(file, formats=_FORMATS) as image:
        if size is not None:  # a large JPEG decodes several times faster at a fraction of its size
            image.draft(None, (4 * max(size), 4 * max(size)))
        return pixels_of(image)


def pixels_of(image: Image.Image) -> np.ndarray:
    """From 0 to 1, with one channel or three, upright, and white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # `convert` would clip these at 255
        return np.asarray(image, np.float32)[None] / (1 if image.mode == "F" else 65535)
    stored = image.mode
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if stored in ("1", "L", "LA"):
        return in_unit_range(np.asarray(image.convert("L"))[None])
    planes = np.asarray(image.convert("RGB")).transpose(2, 0, 1)
    return in_unit_range(planes[:1] if stored[0] == "P" and (planes == planes[0]).all() else planes)


def in_unit_range(values: np.ndarray) -> np.ndarray:
    """Unsigned integers run from black to white. Other types have no such range, and keep their values."""
    return values.astype(np.float32) / (np.iinfo(values.dtype).max if values.dtype.kind == "u" else 1)


def resized(pixels: np.ndarray, size: Size | None) -> np.ndarray:
    if size is None or size == pixels.shape[1:]:
        return pixels
    batch = torch.from_numpy(np.ascontiguousarray(pixels))[None]
    return F.interpolate(batch, size, mode="bilinear", antialias=True)[0].numpy()
