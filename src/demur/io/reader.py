"""Decoding of any `Item` into frames at the model's input size. A failure becomes a frame with an error message."""

import io
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from demur.errors import DemurError, describe_exception, format_option
from demur.io import raster, registry
from demur.io.isolation import DecoderError, ReportedTags, iter_in_worker
from demur.io.limits import MAX_EMBEDDING_DIM, open_regular_file
from demur.io.pixels import validate_finite
from demur.io.preprocessing import FORM_DESCRIPTIONS, DatasetImage, Preprocessing
from demur.io.records import EmbeddingRow, Frame, Item, PreprocessedInput, ReadContext, SkippedFileError

NPY_SUFFIX = ".npy"
# A worker's timeout per frame grows with the file: the first frame of a 16-bit stack needs the range of all frames.
BASE_TIMEOUT_SECONDS, TIMEOUT_SECONDS_PER_MB = 30, 5
_PROCESS_LOCAL_PATHS = ("/dev/stdin", "/dev/fd/", "/proc/self/")  # These name a different file in a worker.


class _DecodedFrame(NamedTuple):
    """The fields of a `Frame` that decoding produces."""

    pixels: np.ndarray | None
    error: str
    tags: dict[str, Any]
    is_skipped: bool = False
    source_pixel_count: int = 0


class _IdentifiedFile(NamedTuple):
    """A file or upload and its format. `timeout` is a worker's seconds per frame, or None to decode in process."""

    source: Path | bytes
    module_name: str
    header: bytes
    timeout: float | None


def read_frames(
    item: Item, preprocessing: Preprocessing, position: int = 0, tag_keywords: Collection[str] = ()
) -> Iterator[Frame]:
    """Yield the frames of `item` lazily, at least one. `tag_keywords` are the DICOM attributes to copy to `tags`."""
    decoded_frames = enumerate(_decode_item(item, preprocessing, tag_keywords), item.row)
    frames = (Frame(item, position, index, *decoded) for index, decoded in decoded_frames)
    yield from frames if item.selected_frames is None else _select_frames(frames, item.selected_frames)


def _select_frames(frames: Iterable[Frame], corners: Mapping[int, tuple[int, int] | None]) -> Iterator[Frame]:
    """Yield the frame for each index in `corners`, or an error if there is none or it is a tile with another corner."""
    remaining = set(corners)
    for frame in frames:
        if frame.index in remaining:
            remaining.remove(frame.index)
            if frame.tile_corner and (expected := corners[frame.index]) not in (None, frame.tile_corner):
                error = f"tile {frame.index} is at {frame.tile_corner}, not {expected}: the table has another tile size"
                frame = replace(frame, pixels=None, error=error)
            yield frame
        if not remaining:
            return
    for index in sorted(remaining):
        yield replace(frame, index=index, pixels=None, error=frame.error or f"the file has no frame {index}")


def is_slide(item: Item) -> bool:
    """Return whether the item's frames are tiles with coordinates. A format that supports slides defines `is_slide`."""
    if not isinstance(item.source, str | os.PathLike):
        return False
    name = item.name.lower()
    modules = (sys.modules.get(entry.module_name) for entry in registry.FORMATS if name.endswith(entry.suffixes))
    if (module := next(modules, None)) and not hasattr(module, "is_slide"):  # Avoids opening every raster file.
        return False
    try:
        file = _identify_file(item.name, item.source)
        if not registry.can_be_slide(file.module_name, file.header):
            return False
        if file.timeout is None:
            return any(_detect_slide(file))
        return any(list(iter_in_worker(_detect_slide, file, timeout=file.timeout)))
    except (OSError, ValueError):  # `read_frames` reports the error.
        return False


def read_embeddings(source: Path | bytes) -> np.ndarray:
    """Return the (N, D) embeddings of a .npy file or upload. A file is memory-mapped, and pickle is never used."""
    name = "the upload" if isinstance(source, bytes) else str(source)
    if isinstance(source, Path) and not source.is_file():
        raise DemurError(f"there is no file {name}")
    try:
        values = np.load(io.BytesIO(source)) if isinstance(source, bytes) else np.load(source, mmap_mode="r")
    except Exception as error:  # NumPy raises many exception types for a corrupt header.
        reason = "it is not an array of plain numbers" if "pickle" in str(error) else describe_exception(error)
        raise DemurError(f"{name} is not a .npy file that can be read: {reason}") from error
    return validate_embeddings(np.asarray(values), name)


def validate_embeddings(values: np.ndarray, name: str) -> np.ndarray:
    """Return `values` as an (N, D) array, or raise a `DemurError` that refers to them as `name`."""
    if values.dtype.kind not in "fiu" or values.ndim not in (1, 2) or not values.size:
        raise DemurError(
            f"{name} has dtype {values.dtype} and shape {values.shape}; embeddings are numbers, N×D, one row per image"
        )
    if values.shape[-1] > MAX_EMBEDDING_DIM:
        raise DemurError(f"{name} has {values.shape[-1]:,} columns, which exceeds the limit of {MAX_EMBEDDING_DIM:,}")
    return np.atleast_2d(values)


def format_mismatch_error(reason: str) -> str:
    """Return the error message for a file that is given to a guard with a `Preprocessing.mismatch_reason`."""
    resize, crop_from, mean, std = map(format_option, ("resize", "crop_from", "mean", "std"))
    return (
        f"this guard takes only samples like those of its Dataset, and no files: {reason}. To score files, fit it on "
        "them, or on a Dataset whose transform has only Resize, CenterCrop, Grayscale, ToTensor and Normalize, or "
        f"describe the transform with {resize} or {crop_from}, {mean} and {std}"
    )


def _detect_slide(file: _IdentifiedFile) -> Iterator[bool]:
    """Yield whether the file is a slide. This is a generator so that a worker can run it."""
    module = import_module(file.module_name)
    yield hasattr(module, "is_slide") and module.is_slide(file.source)


def _decode_item(item: Item, preprocessing: Preprocessing, tag_keywords: Collection[str]) -> Iterator[_DecodedFrame]:
    tags: dict[str, Any] = {}
    try:
        source = item.source() if callable(item.source) else item.source
        if isinstance(source, DatasetImage):
            source, preprocessing = source.image, _adjust_for_dataset(preprocessing, source.is_cropped)
        if isinstance(source, Exception):
            raise source
        if (inputs := _read_without_format(source, preprocessing)) is not None:
            yield from (_make_frame(image, preprocessing, {}) for image in inputs)
        elif (file := _identify_file(item.name, source)).timeout is None:
            yield from _decode_file(file, preprocessing, tag_keywords)
        else:
            for decoded in iter_in_worker(_decode_file, file, preprocessing, tuple(tag_keywords), timeout=file.timeout):
                tags = decoded.tags
                yield decoded
    except DecoderError as error:
        yield _make_error_frame(error, error.tags or tags)
    except Exception as error:
        yield _make_error_frame(error, tags)


def _adjust_for_dataset(preprocessing: Preprocessing, is_cropped: bool) -> Preprocessing:
    """Return the steps that remain for a `DatasetImage`. A guard fitted on such images takes it despite a mismatch."""
    return replace(
        preprocessing,
        crop_from=None if is_cropped else preprocessing.crop_from,
        mismatch_reason=preprocessing.mismatch_reason if preprocessing.tensors_only else "",
    )


def _read_without_format(source: Any, preprocessing: Preprocessing) -> Iterable[Any] | None:
    """Return the inputs in an in-memory source or a .npy file, or None for a source that a format module reads."""
    if isinstance(source, PreprocessedInput):
        return [source]
    if preprocessing.form == "vector" and _is_npy(source):
        rows = read_embeddings(source if isinstance(source, bytes) else Path(source))
        return (EmbeddingRow(rows, index)() for index in range(len(rows)))
    if not preprocessing.is_image:
        raise DemurError(f"this guard takes {FORM_DESCRIPTIONS[preprocessing.form]}; got an image or another file")
    if isinstance(source, Image.Image):
        return raster.read_image(source, preprocessing)
    return raster.read_array(source, preprocessing) if isinstance(source, np.ndarray) else None


def _is_npy(source: object) -> bool:
    if isinstance(source, bytes):
        return source.startswith(np.lib.format.MAGIC_PREFIX)
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(NPY_SUFFIX)


def _identify_file(name: str, source: bytes | str | os.PathLike[str]) -> _IdentifiedFile:
    resolved = source if isinstance(source, bytes) else Path(source).absolute()
    with _open_source(resolved) as stream:
        if not (header := stream.read(registry.SNIFF_BYTES)):
            raise DemurError("the file is empty")
        name = resolved.name if isinstance(resolved, Path) else name
        module_name = registry.detect_format(name, header[: registry.HEADER_BYTES]).module_name
        if registry.can_decode_in_process(module_name, header):
            return _IdentifiedFile(resolved, module_name, header, None)
        if isinstance(resolved, Path) and str(resolved).startswith(_PROCESS_LOCAL_PATHS):
            resolved = header + stream.read()
        timeout = BASE_TIMEOUT_SECONDS + TIMEOUT_SECONDS_PER_MB * stream.seek(0, os.SEEK_END) / 1e6
        return _IdentifiedFile(resolved, module_name, header, timeout)


def _open_source(source: Path | bytes) -> BinaryIO:
    return open_regular_file(source) if isinstance(source, Path) else io.BytesIO(source)


def _decode_file(
    file: _IdentifiedFile, preprocessing: Preprocessing, tag_keywords: Collection[str]
) -> Iterator[_DecodedFrame]:
    tags = ReportedTags()
    try:
        with _open_source(file.source) as stream:
            path = file.source if isinstance(file.source, Path) else None
            context = ReadContext(stream, path, preprocessing, tag_keywords, tags)
            for image in import_module(file.module_name).read(context):
                yield _make_frame(image, preprocessing, tags)
    except Exception as error:  # Decoders raise arbitrary exception types for a corrupt file.
        yield _make_error_frame(error, tags)


def _make_frame(image: Any, preprocessing: Preprocessing, tags: dict[str, Any]) -> _DecodedFrame:
    pixel_count = 0 if isinstance(image, PreprocessedInput) else raster.count_source_pixels(image)
    return _DecodedFrame(_preprocess(image, preprocessing), "", dict(tags), source_pixel_count=pixel_count)


def _make_error_frame(error: Exception, tags: dict[str, Any]) -> _DecodedFrame:
    if isinstance(error, DemurError):
        message = str(error)
    elif isinstance(error, MemoryError):
        message = "cannot be read: decoding takes too much memory"
    else:
        message = f"cannot be read: {getattr(error, 'strerror', None) or describe_exception(error)}"
    return _DecodedFrame(None, message, dict(tags), isinstance(error, SkippedFileError))


def _preprocess(image: Any, preprocessing: Preprocessing) -> np.ndarray:
    """Return the `Frame.pixels` of an 8-bit image or a `PreprocessedInput`."""
    if isinstance(image, PreprocessedInput):
        if mismatch := preprocessing.describe_shape_mismatch(image.values.shape):
            raise DemurError(mismatch)
        return validate_finite(image.values)
    if preprocessing.mismatch_reason:
        raise DemurError(format_mismatch_error(preprocessing.mismatch_reason))
    if preprocessing.tensors_only:
        raise DemurError(
            "this guard was fitted on float tensors of unknown normalization and takes only those; "
            f"fit it with {format_option('mean')} and {format_option('std')} to score images"
        )
    return preprocessing.transform_image(image)
