"""Reading of DICOM files as the 8-bit frames that a viewer displays."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.multival import MultiValue
from pydicom.pixels import apply_color_lut, iter_pixels, pixel_array

from demur.errors import DemurError, describe_exception, import_optional
from demur.io import dicom_header, pixels, slide
from demur.io.dicom_header import get_functional_group, get_value
from demur.io.limits import check_image_size, open_regular_file
from demur.io.pixels import Window
from demur.io.raster import RasterImage
from demur.io.records import SLICE_POSITION_TAG, ReadContext, SkippedFileError

_MAX_BUFFERED_BYTES = 2_000_000  # The frames of a larger file are streamed.
_FILE_META_BYTES = 512  # The preamble and the start of the file meta information, which has the SOP class.
_GROUP_KEYWORDS = ("PatientID", "StudyInstanceUID", "SeriesInstanceUID")
# A fixed plugin for each transfer syntax keeps pixels independent of what else is installed. GDCM decodes the rest.
_DECODING_PLUGINS = {
    uid.JPEGBaseline8Bit: "pillow",
    uid.RLELossless: "pydicom",
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "pylibjpeg"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "pyjpegls"),
}
_UINT16_RANGE = 2**16


def is_slide(path: Path) -> bool:
    with suppress(OSError, DemurError), open_regular_file(path) as stream:  # `read` reports errors.
        return _has_slide_sop_class(stream)
    return False


def _has_slide_sop_class(stream: BinaryIO) -> bool:
    stream.seek(0)
    return uid.VLWholeSlideMicroscopyImageStorage.encode() in stream.read(_FILE_META_BYTES)


def read(context: ReadContext) -> Iterator[RasterImage]:
    """Yield each frame at 8 bits. The tags are stored first, so that an error row has them too."""
    stream, preprocessing = context.stream, context.preprocessing
    is_whole_slide = _has_slide_sop_class(stream)
    is_large = stream.seek(0, os.SEEK_END) > _MAX_BUFFERED_BYTES
    stream.seek(0)
    header = pydicom.dcmread(stream, stop_before_pixels=is_large, force=True)
    for keyword in (*_GROUP_KEYWORDS, *context.tag_keywords):
        if pydicom.datadict.tag_for_keyword(keyword) is not None and (value := get_value(header, keyword)) is not None:
            context.tags[keyword] = "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value)
    if is_whole_slide:
        stream.seek(0)
        yield from slide.read(context)
        return
    if not header.get("Rows") or not header.get("Columns"):
        sop_class = getattr(header.get("SOPClassUID"), "name", "unknown SOP class")
        raise DemurError(f"this DICOM file contains no image ({sop_class})")
    is_tomographic = dicom_header.is_tomographic(header)
    if is_tomographic and (skip_reason := dicom_header.find_skip_reason(header)):
        raise SkippedFileError(skip_reason)
    frame_count = int(header.get("NumberOfFrames") or 1)
    check_image_size(header.Rows, header.Columns, frame_count)
    is_slice = is_tomographic and frame_count == 1
    context.tags[SLICE_POSITION_TAG] = tuple(dicom_header.get_slice_position(header, is_slice))
    for index, image in enumerate(_render_frames(stream, header, frame_count, preprocessing.window)):
        if preprocessing.preserves_aspect_ratio:
            image = preprocessing.resample_to_square_pixels(image, dicom_header.get_pixel_spacing(header, index))
        orientation = dicom_header.get_orientation(header, index) if is_tomographic else None
        yield orientation.reorient(image) if orientation else image


def _render_frames(stream: BinaryIO, header: Dataset, frame_count: int, window: Window | None) -> Iterator[np.ndarray]:
    iter_frames = partial(_decode_frames, stream, header, frame_count)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return (_apply_palette(frame, header) for frame in iter_frames())
    if header.get("SamplesPerPixel", 1) > 1:
        return pixels.convert_to_uint8(iter_frames, frame_count, None)
    return _apply_display_pipeline(header, iter_frames, frame_count, window)


def _decode_frames(stream: BinaryIO, header: Dataset, frame_count: int) -> Iterator[np.ndarray]:
    """Yield the stored values of each frame, as (Rows, Columns) or (Rows, Columns, samples)."""
    syntax = header.file_meta.get("TransferSyntaxUID")
    source: Any = stream
    # A single frame is read into memory, as are the unusual files that pydicom cannot stream.
    if frame_count == 1 or syntax in (None, uid.DeflatedExplicitVRLittleEndian) or header.preamble is None:
        stream.seek(0)
        source = header if "PixelData" in header else pydicom.dcmread(stream, force=True)
        source.file_meta.TransferSyntaxUID = syntax or (
            uid.ImplicitVRLittleEndian if source.original_encoding[0] else uid.ExplicitVRLittleEndian
        )
    decoded_count = 0
    options: dict[str, Any] = {"decoding_plugin": _DECODING_PLUGINS[syntax]} if syntax in _DECODING_PLUGINS else {}
    try:
        for frame in [pixel_array(source, **options)] if frame_count == 1 else iter_pixels(source, **options):
            if frame.shape[:2] != (header.Rows, header.Columns):
                raise ValueError(f"a frame has shape {frame.shape}; expected ({header.Rows}, {header.Columns})")
            decoded_count += 1
            yield frame
    except (RuntimeError, ValueError, AttributeError) as error:
        if syntax == uid.JPEGExtended12Bit and header.get("BitsStored", 8) > 8:
            import_optional("libjpeg", "jpeg12", "12-bit JPEG")
        raise DemurError(f"the DICOM pixel data cannot be decoded: {describe_exception(error)}") from error
    if decoded_count < frame_count:
        raise DemurError(f"the file is truncated: it has {decoded_count} of {frame_count} frames")


def _apply_palette(frame: np.ndarray, header: Dataset) -> np.ndarray:
    colors = apply_color_lut(frame, header)[..., :3]
    # Some writers store 8-bit colors in 16-bit entries, so the bit depth is inferred from the whole table.
    max_entry = apply_color_lut(np.arange(2**header.BitsStored, dtype=frame.dtype)[None], header).max()
    return pixels.rescale_to_uint8(colors, 0, 65535 if max_entry > 255 else 255)


def _apply_display_pipeline(
    header: Dataset, iter_frames: Callable[[], Iterator[np.ndarray]], frame_count: int, window: Window | None
) -> Iterator[np.ndarray]:
    """Yield grayscale frames as uint8: modality LUT, VOI LUT or `window`, at most one inversion, and black padding."""
    value_range = None
    is_inverted = (
        header.PhotometricInterpretation == "MONOCHROME1" or get_value(header, "PresentationLUTShape") == "INVERSE"
    )
    for index, frame in enumerate(iter_frames()):
        padding_mask = _compute_padding_mask(frame, header)
        values = _apply_modality_lut(frame, header, index)
        image = pixels.apply_window(values, window) if window else _apply_voi_lut(values, header, index)
        if image is None:
            if value_range is None:
                value_range = _compute_display_range(header, iter_frames() if frame_count > 1 else iter([frame]))
            image = pixels.rescale_to_uint8(values, *value_range)
        if is_inverted:
            image = 255 - image
        if padding_mask is not None:
            image *= ~padding_mask
        yield image


class _LookupTable(NamedTuple):
    """A modality or VOI LUT (PS3.3 C.11.1.1, C.11.2.1.1). `first_input` is the value that maps to the first entry."""

    first_input: int
    entries: np.ndarray

    @classmethod
    def from_item(cls, item: Dataset, is_input_signed: bool) -> "_LookupTable":
        length, first_input = item.LUTDescriptor[0] % _UINT16_RANGE or _UINT16_RANGE, item.LUTDescriptor[1]
        if isinstance(data := item.LUTData, bytes):
            words = np.frombuffer(data, ">u2" if item.original_encoding[1] is False else "<u2", len(data) // 2)
        else:
            words = np.array(data, np.int64, ndmin=1)
        entries = words.astype("<u2")
        if len(entries) < length:
            if len(entries) != (length + 1) // 2:
                raise DemurError(f"LUTData is truncated: it has {len(entries)} of {length} entries")
            entries = entries.view(np.uint8)  # Two 8-bit entries are packed into each word.
        # Implicit VR does not specify whether `first_input` is signed. It is if the input is.
        if first_input >= _UINT16_RANGE // 2 and (is_input_signed or first_input + length > _UINT16_RANGE):
            first_input -= _UINT16_RANGE
        elif first_input + length <= 0 and not is_input_signed:
            first_input += _UINT16_RANGE
        return cls(first_input, entries[:length])

    @property
    def max_output(self) -> int:
        """The maximum at the entries' actual bit depth (at least 8), because the declared depth is often wrong."""
        return 2 ** max(8, int(self.entries.max()).bit_length()) - 1

    def apply(self, values: np.ndarray) -> np.ndarray:
        integers = np.rint(values) if values.dtype.kind == "f" else values
        return self.entries.take(integers.astype(np.int64) - self.first_input, mode="clip")


def _compute_padding_mask(frame: np.ndarray, header: Dataset) -> np.ndarray | None:
    """Return the (H, W) mask of padding pixels (PS3.3 C.7.5.1.1.2), or None if there are none."""
    prefix = {"float32": "Float", "float64": "DoubleFloat"}[frame.dtype.name] if frame.dtype.kind == "f" else ""
    if not isinstance(value := get_value(header, f"{prefix}PixelPaddingValue"), int | float):
        return None
    limit = get_value(header, f"{prefix}PixelPaddingRangeLimit")
    bounds = np.array([value, limit if isinstance(limit, int | float) else value])
    if not prefix:  # Writers confuse US and SS, so the 16 bits get the signedness of the pixels.
        bounds = bounds.astype(np.int16 if frame.dtype.kind == "i" else np.uint16)
    low, high = sorted(bounds.tolist())
    mask = frame == low if low == high else (low <= frame) & (frame <= high)
    return mask if mask.any() else None


def _apply_modality_lut(frame: np.ndarray, header: Dataset, frame_index: int) -> np.ndarray:
    """Return modality values, such as Hounsfield units, from the LUT or the slope and intercept (PS3.3 C.11.1)."""
    group = get_functional_group(header, frame_index, "PixelValueTransformationSequence")
    if items := get_value(group, "ModalityLUTSequence"):
        return _LookupTable.from_item(items[0], bool(get_value(header, "PixelRepresentation"))).apply(frame)
    slope = float(get_value(group, "RescaleSlope") or 1)
    intercept = float(get_value(group, "RescaleIntercept") or 0)
    pixels.validate_finite(frame)
    if (slope, intercept) == (1, 0):
        return frame
    if not math.isfinite(slope + intercept):
        raise DemurError(f"RescaleSlope and RescaleIntercept must be finite; got {slope} and {intercept}")
    values = frame.astype(np.result_type(frame.dtype, np.float32))
    if slope != 1:
        values *= slope
    values += intercept
    return values


def _apply_voi_lut(values: np.ndarray, header: Dataset, frame_index: int) -> np.ndarray | None:
    """Return uint8 values from the file's first window or VOI LUT (PS3.3 C.11.2), or None if it has neither."""
    group = get_functional_group(header, frame_index, "FrameVOILUTSequence")
    center, width = (_get_first_float(get_value(group, keyword)) for keyword in ("WindowCenter", "WindowWidth"))
    if center is not None and width is not None and width > 0:
        return pixels.apply_window(values, (center, width), get_value(group, "VOILUTFunction") or "LINEAR")
    if items := get_value(group, "VOILUTSequence"):
        input_range = _apply_modality_lut(np.array(_get_stored_range(header)), header, frame_index)
        table = _LookupTable.from_item(items[0], bool(input_range.min() < 0))
        return pixels.rescale_to_uint8(table.apply(values), 0, table.max_output)
    return None


def _get_first_float(value: Any) -> float | None:
    value = value[0] if isinstance(value, MultiValue) else value
    return None if value in (None, "") else float(value)


def _get_stored_range(header: Dataset) -> tuple[int, int]:
    """Return the minimum and maximum that a stored pixel can represent."""
    level_count = 2 ** (get_value(header, "BitsStored") or header.BitsAllocated)
    minimum = -level_count // 2 if get_value(header, "PixelRepresentation") else 0
    return minimum, minimum + level_count - 1


def _compute_display_range(header: Dataset, frames: Iterator[np.ndarray]) -> tuple[float, float]:
    """Return the modality values of black and white without a window. Above 8 bits, use the non-padding pixels."""
    minimum, maximum = _get_stored_range(header)
    if maximum - minimum < 2**8:
        return pixels.compute_value_range([_apply_modality_lut(np.arange(minimum, maximum + 1), header, 0)])
    unpadded = (frame if (mask := _compute_padding_mask(frame, header)) is None else frame[~mask] for frame in frames)
    extrema = (_map_extrema(frame, header, index) for index, frame in enumerate(unpadded) if frame.size)
    return pixels.compute_value_range(extrema)


def _map_extrema(frame: np.ndarray, header: Dataset, frame_index: int) -> np.ndarray:
    """Return modality values that include the frame's extrema. A LUT may not be monotonic, so it maps all pixels."""
    group = get_functional_group(header, frame_index, "PixelValueTransformationSequence")
    values = frame if get_value(group, "ModalityLUTSequence") else np.array([frame.min(), frame.max()])
    return _apply_modality_lut(values, header, frame_index)
