"""Reading of PNG, JPEG and the other formats that Pillow opens, and of in-memory images."""

import re
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps

from demur.errors import DemurError
from demur.io.limits import MAX_PIXELS, check_image_size
from demur.io.pixels import Window, convert_to_uint8
from demur.io.preprocessing import Preprocessing
from demur.io.records import ReadContext

type RasterImage = Image.Image | np.ndarray

ORIENTATION_TAG, RESOLUTION_TAGS, _SUBFILE_TYPE_TAG = 274, (282, 283), 254
# Only formats that Pillow decodes itself: EPS, for example, would start Ghostscript.
_PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "JPEG2000", "PPM", "AVIF")
_HIGH_DEPTH_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
# A pixel's longer side over its shorter. A smaller ratio is a rounding error, and a larger one an unset field.
_MIN_PIXEL_ASPECT, _MAX_PIXEL_ASPECT = 1.01, 20
_PNG_DEPTH_OFFSET = 24
_SOURCE_PIXEL_COUNT_KEY = "demur source pixel count"
_J2K_SIGNATURE, _J2K_DEPTH_OFFSET = b"\xff\x4f\xff\x51", 42  # ISO 15444-1 A.5.1: depth - 1, plus 128 if signed.


def read(context: ReadContext) -> Iterator[RasterImage]:
    """Yield each frame of a file as an 8-bit image, with its EXIF orientation applied."""
    stream, preprocessing = context.stream, context.preprocessing
    header = stream.read(24)
    stream.seek(0)
    if header.startswith(b"\x89PNG") and len(header) == 24:
        width, height = struct.unpack(">II", header[16:])
        check_image_size(height, width)
    try:
        image = Image.open(stream, formats=_PILLOW_FORMATS)
    except Image.DecompressionBombError:
        raise DemurError(f"the image exceeds the limit of {MAX_PIXELS:,} pixels per frame") from None
    except Image.UnidentifiedImageError:
        raise DemurError("not an image in a format that demur reads, or its header is corrupt") from None
    # The other frames of a phone's JPEG are previews and depth maps.
    frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    check_image_size(image.height, image.width, frame_count)
    if image.format in ("JPEG", "MPO") and preprocessing.draft_jpeg:
        image.info[_SOURCE_PIXEL_COUNT_KEY] = image.height * image.width
        image.draft(None, (2 * max(preprocessing.size),) * 2)
    if (values := _decode_stored_values(image, stream, preprocessing.window)) is not None:
        for plane in read_array(values, preprocessing):
            yield apply_geometry(plane, _get_orientation(image), _get_pixel_aspect(image), preprocessing)
        return
    for index in range(frame_count):
        image.seek(index)
        is_preview = index and image.format == "TIFF" and image.getexif().get(_SUBFILE_TYPE_TAG, 0) & 1
        if not is_preview:
            yield from read_image(image, preprocessing)


def read_image(image: Image.Image, preprocessing: Preprocessing) -> Iterator[RasterImage]:
    """Yield the current frame of a PIL image at 8 bits, with its EXIF orientation and pixel aspect ratio applied."""
    check_image_size(image.height, image.width)
    aspect = _get_pixel_aspect(image)
    if _get_orientation(image) in _TRANSPOSING_ORIENTATIONS:  # Before `load`, which rotates a TIFF and drops the tag.
        aspect = 1 / aspect
    image.load()
    if _get_orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    for plane in read_array(np.asarray(image), preprocessing) if image.mode in _HIGH_DEPTH_MODES else [image]:
        yield _apply_pixel_aspect(plane, aspect, preprocessing)


def read_array(values: np.ndarray, preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """Yield an (H, W) or (H, W, C) array as one uint8 image."""
    check_image_size(*values.shape[:2])
    return convert_to_uint8(lambda: [values], 1, preprocessing.window)


def count_source_pixels(image: RasterImage) -> int:
    """Return a decoded image's height times width; for a JPEG that was decoded at a reduced scale, the file's."""
    if isinstance(image, np.ndarray):
        return int(image.shape[0] * image.shape[1])
    return int(image.info.get(_SOURCE_PIXEL_COUNT_KEY, image.height * image.width))


def apply_geometry(plane: np.ndarray, orientation: int, aspect: float, preprocessing: Preprocessing) -> RasterImage:
    """Return a stored uint8 plane with an EXIF orientation and a pixel aspect ratio applied."""
    image = Image.fromarray(plane)
    image.getexif()[ORIENTATION_TAG] = orientation
    aspect = 1 / aspect if orientation in _TRANSPOSING_ORIENTATIONS else aspect
    return _apply_pixel_aspect(ImageOps.exif_transpose(image), aspect, preprocessing)


def compute_pixel_aspect(x_resolution: Any, y_resolution: Any) -> float:
    """Return a pixel's height over its width, from pixels per unit length, or 1 if these are missing or implausible."""
    if not x_resolution or not y_resolution:
        return 1
    aspect = float(x_resolution) / float(y_resolution)
    return aspect if aspect > 0 and _MIN_PIXEL_ASPECT < max(aspect, 1 / aspect) <= _MAX_PIXEL_ASPECT else 1


def _get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ORIENTATION_TAG, 1)


def _get_pixel_aspect(image: Image.Image) -> float:
    if not image.format:  # The image was created in memory, so metadata inherited from a file may be stale.
        return 1
    if image.format == "TIFF":
        return compute_pixel_aspect(*map(image.getexif().get, RESOLUTION_TAGS))
    densities = image.info.get("jfif_density") or image.info.get("aspect") or image.info.get("dpi", (1, 1))
    return compute_pixel_aspect(*densities)


def _apply_pixel_aspect(image: RasterImage, aspect: float, preprocessing: Preprocessing) -> RasterImage:
    if aspect == 1 or not preprocessing.preserves_aspect_ratio:
        return image
    values = image if isinstance(image, np.ndarray) else np.asarray(image.convert("RGB"))
    return preprocessing.resample_to_square_pixels(values, (aspect, 1))


def _decode_stored_values(image: Any, stream: BinaryIO, window: Window | None) -> np.ndarray | None:
    """Return the (H, W) or (H, W, C) stored values if Pillow would truncate, rescale or offset them, or else None."""
    if image.format == "PNG":
        return _decode_16_bit_color_png(stream)
    if image.format == "JPEG2000":
        return _decode_high_depth_jpeg2000(stream)
    # Pillow's rescaling is harmless for a grayscale image without a window, which is rescaled anyway.
    if image.format == "PPM" and (window or image.mode == "RGB"):
        return _decode_high_depth_pnm(image, stream)
    return None


def _decode_16_bit_color_png(stream: BinaryIO) -> np.ndarray | None:
    stream.seek(_PNG_DEPTH_OFFSET)
    bit_depth, color_type = stream.read(2)
    if bit_depth < 16 or not color_type:
        return None
    import imagecodecs

    stream.seek(0)
    return imagecodecs.png_decode(stream.read())


def _decode_high_depth_jpeg2000(stream: BinaryIO) -> np.ndarray | None:
    stream.seek(0)
    content = stream.read()
    start = content.find(_J2K_SIGNATURE)
    if start < 0 or content[start + _J2K_DEPTH_OFFSET] < 8:
        return None
    import imagecodecs

    return imagecodecs.jpeg2k_decode(content)


def _decode_high_depth_pnm(image: Any, stream: BinaryIO) -> np.ndarray | None:
    decoder, _, offset, arguments = image.tile[0]
    if decoder == "raw" or image.mode == "1" or arguments[-1] < 256:  # The last argument is the file's maxval.
        return None
    shape = image.height, image.width, len(image.getbands())
    sample_count = np.prod(shape)
    stream.seek(offset)
    if decoder == "ppm_plain":
        values = np.fromstring(re.sub(rb"#[^\r\n]*", b"", stream.read()), np.uint16, sep=" ")
    else:
        content = stream.read(2 * sample_count)
        values = np.frombuffer(content, ">u2", len(content) // 2)
    if len(values) < sample_count:
        raise DemurError(f"the file is truncated: it has {len(values)} of {sample_count} samples")
    return values[:sample_count].reshape(shape)
