"""Inferring the preprocessing that reproduces a torch Dataset's transform on image files, and verifying it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from demur.data import in_memory
from demur.data.image_options import ImageOptions
from demur.data.torch_datasets import find_original_images, get_dataset_image, list_transform_steps, parse_transform
from demur.errors import DemurError
from demur.io.preprocessing import Preprocessing
from demur.io.reader import format_mismatch_error, read_frames
from demur.io.records import Item, PreprocessedInput
from demur.utils.console import logger

_SAMPLE_SIZE = 24
# Mean absolute errors on a scale of 0 to 255. Resizing a tensor and resizing a PIL image differ by up to 0.33.
_TOLERANCE = 0.6
_EXPLICIT_RESIZE_TOLERANCE = 4.0  # the user's implementation of a resize mode may align the edges differently
_NORMALIZATION_DIGITS = 5
_COMMON_CROP_RATIOS = (1, 256 / 224, 128 / 96)


class _ImagePair(NamedTuple):
    """An image after the Dataset's transform, and the files or images that it may have been computed from."""

    transformed: Any
    originals: list[Any]


def list_common_resizings(size: Sequence[int]) -> list[dict[str, Any]]:
    """Return the `resize` and `crop_from` options of stretching, common center crops and padding to `size`."""
    crops = [{"resize": "crop", "crop_from": round(ratio * max(size))} for ratio in _COMMON_CROP_RATIOS]
    return [{"resize": "stretch", "crop_from": None}, *crops, {"resize": "pad", "crop_from": None}]


def infer_dataset_preprocessing(
    dataset: Any, example: object, explicit: ImageOptions, calibration: Any
) -> ImageOptions:
    """Return the user's `explicit` options, completed from `dataset`, whose first image is `example`.

    `mismatch_reason` is set unless they are known to reproduce `dataset`, and `calibration` if that is a Dataset.
    """
    parsed_options, unsupported = parse_transform(dataset)
    is_preprocessed = isinstance(example, PreprocessedInput)
    if not is_preprocessed:  # demur normalizes integer images itself
        parsed_options = {name: value for name, value in parsed_options.items() if name not in ("mean", "std")}
    options = _fill_options(explicit, parsed_options, example)
    if isinstance(example, PreprocessedInput) and example.values.shape[2] not in (1, 3):  # files decode to 1 or 3
        return options
    # The reasons are stored in the guard file, so their text contributes to the guard's id.
    if pairs := _sample_image_pairs(dataset):
        match = _find_matching_options(pairs, options, explicit, example)
        calibration_pairs = _sample_image_pairs(calibration) if in_memory.is_dataset(calibration) else []
        if match and _is_reproduced(calibration_pairs, match, example, _EXPLICIT_RESIZE_TOLERANCE):
            return match
        reason = "the calibration images are prepared otherwise" if match else "its images differ from their files"
    elif explicit.has_explicit_resize or (not unsupported and (list_transform_steps(dataset) or not is_preprocessed)):
        return options
    else:
        reason = "it does not show how its images were resized"
    if unsupported:
        reason += f", and demur cannot repeat {', '.join(unsupported)}"
    logger.warning("Note: %s", format_mismatch_error(reason))
    return replace(options, mismatch_reason=reason)


def _fill_options(options: ImageOptions, defaults: dict[str, Any], example: object) -> ImageOptions:
    """Return `options` with unset fields taken from `defaults`, or unchanged if the combination is invalid."""
    updates = {name: value for name, value in defaults.items() if getattr(options, name) is None or name == "grayscale"}
    with suppress(DemurError):
        filled = replace(options, **updates)
        filled.build_preprocessing({}, example)
        return filled
    return options


def _sample_image_pairs(dataset: Any) -> list[_ImagePair]:
    """Return evenly spaced images of a Dataset or DataLoader, omitting those whose originals are unavailable."""
    pairs = []
    with suppress(Exception):  # user code can raise anything, and an iterable Dataset has no length
        image_count = len(dataset.dataset if hasattr(dataset, "batch_sampler") else dataset)
        for index in np.unique(np.linspace(0, image_count - 1, _SAMPLE_SIZE, dtype=int)).tolist():
            if originals := find_original_images(dataset, index):
                pairs.append(_ImagePair(get_dataset_image(dataset, index), originals))
    return pairs


def _find_matching_options(
    pairs: list[_ImagePair], options: ImageOptions, explicit: ImageOptions, example: object
) -> ImageOptions | None:
    """Return the first candidate that reproduces all `pairs`, or None."""
    attempts = [(candidate, _TOLERANCE) for candidate in _iter_candidates(options, explicit, example)]
    if explicit.has_explicit_resize:
        attempts.append((attempts[0][0], _EXPLICIT_RESIZE_TOLERANCE))
    for candidate, tolerance in attempts:
        if isinstance(example, PreprocessedInput) and (candidate.mean is None or candidate.std is None):
            normalization = _estimate_normalization(pairs, candidate.build_preprocessing({}, example))
            candidate = _fill_options(candidate, normalization, example)
        if _is_reproduced(pairs, candidate, example, tolerance):
            return candidate
    return None


def _iter_candidates(options: ImageOptions, explicit: ImageOptions, example: object) -> Iterator[ImageOptions]:
    """Yield the parsed `options` and then, for float tensors that custom code may have made, the common resizings."""
    if not isinstance(example, PreprocessedInput):
        yield options
        return
    yield _fill_options(options, {"interpolation": "bilinear"}, example)
    base = replace(options, resize=explicit.resize, crop_from=explicit.crop_from, interpolation=explicit.interpolation)
    for interpolation in ("bilinear", "bicubic", "lanczos", "nearest"):
        for resizing in list_common_resizings(example.values.shape[:2]):
            yield _fill_options(base, resizing | {"interpolation": interpolation}, example)


def _read_pixels(source: Any, preprocessing: Preprocessing) -> np.ndarray | None:
    return next(read_frames(Item("<data set>", source), preprocessing)).pixels


def _is_reproduced(pairs: list[_ImagePair], options: ImageOptions, example: object, tolerance: float) -> bool:
    """Return whether, in every pair, some original read with `options` matches the transformed image."""
    preprocessing = options.build_preprocessing({}, example)
    for transformed, originals in pairs:
        if (values := _read_pixels(transformed, preprocessing)) is None:
            return False
        is_normalized = isinstance(transformed, PreprocessedInput)
        expected = preprocessing.to_pixel_values(values) if is_normalized else values.astype(float)
        candidates = (_read_pixels(original, preprocessing) for original in originals)
        if not any(pixels is not None and np.abs(pixels - expected).mean() <= tolerance for pixels in candidates):
            return False
    return True


def _estimate_normalization(pairs: list[_ImagePair], preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the per-channel `mean` and `std` that match the moments of the first originals to their tensors."""
    preprocessing = replace(preprocessing, tensors_only=False)
    sources = [(pair.originals[0], pair.transformed) for pair in pairs[:4]]
    arrays = [[_read_pixels(source, preprocessing) for source in pair] for pair in sources]
    readable = [(pixels / 255, values) for pixels, values in arrays if pixels is not None and values is not None]
    if not readable:
        return {}
    pixels, values = np.array(readable, float).swapaxes(0, 1).reshape(2, -1, preprocessing.channels)
    if not values.std(0).all():
        return {}
    std = pixels.std(0) / values.std(0)
    mean = (pixels.mean(0) - std * values.mean(0)).round(_NORMALIZATION_DIGITS) + 0  # adding 0 turns -0.0 into 0.0
    return {"mean": mean.tolist(), "std": [float(f"{value:.{_NORMALIZATION_DIGITS}g}") for value in std]}
