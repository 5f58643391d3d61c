"""The user's preprocessing options, and their resolution against a model's defaults."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from demur.errors import DemurError, format_option
from demur.io.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from demur.io.records import PreprocessedInput
from demur.options import ImageKeywords, ImageSize, Numbers

_INTEGER_TOLERANCE = 0.01  # the maximum distance of a denormalized pixel value from an integer


@dataclass(frozen=True)
class ImageOptions:
    """The values of `ImageKeywords`. The last three fields are internal; `Preprocessing` describes them."""

    size: ImageSize = None
    resize: str | None = None
    crop_from: ImageSize = None
    interpolation: str | None = None
    channels: int | None = None
    mean: Numbers = None
    std: Numbers = None
    window: Numbers = None
    mpp: float | None = None
    grayscale: bool = False
    draft_jpeg: bool = True
    mismatch_reason: str = ""

    def __post_init__(self) -> None:
        # Reject options that are invalid for every model. The model's size is not known yet; 1×1 fits any crop.
        self.build_preprocessing({"size": (1, 1)})

    def get_explicit_keywords(self) -> list[str]:
        """Return the names of the keywords that the user set."""
        return [name for name in ImageKeywords.__annotations__ if getattr(self, name) is not None]

    def parse_size(self) -> tuple[int, int] | None:
        """Return `size` as (height, width), or None if it is not set."""
        size = _parse_size("size", self.size)
        return (size, size) if isinstance(size, int) else size

    @property
    def has_explicit_resize(self) -> bool:
        return self.resize is not None or self.crop_from is not None

    def build_preprocessing(self, defaults: Mapping[str, Any], example: object = None) -> Preprocessing:
        """Return the model's `defaults` overridden by these options. A preprocessed `example` sets the shape."""
        overrides = vars(self) | {"size": self.parse_size(), "crop_from": _parse_size("crop_from", self.crop_from)}
        if self.crop_from is not None:
            overrides |= {"resize": self.resize or "crop", "draft_jpeg": False}
        overrides |= {name: _parse_numbers(name, overrides[name]) for name in ("window", "mean", "std")}
        if self.size is not None or self.has_explicit_resize or isinstance(example, PreprocessedInput):
            # The default crop applies only to the default size and resize mode.
            defaults = {name: value for name, value in defaults.items() if name != "crop_from"}
        elif "crop_from" in defaults:
            overrides["draft_jpeg"] = False
        fields: dict[str, Any] = {"channels": 3, "mean": IMAGENET_MEAN, "std": IMAGENET_STD, **defaults}
        fields |= {name: value for name, value in overrides.items() if value is not None}
        if isinstance(example, PreprocessedInput):
            fields |= {"size": example.values.shape[:2], "channels": example.values.shape[2]}
            fields["tensors_only"] = fields["channels"] not in (1, 3) or bool(self.mismatch_reason)
        for name in ("mean", "std"):
            if len(fields[name]) == 1 or (overrides[name] is None and len(fields[name]) != fields["channels"]):
                fields[name] = (float(np.mean(fields[name])),) * fields["channels"]
        preprocessing = Preprocessing(**fields)
        if isinstance(example, PreprocessedInput) and (self.mean is None or self.std is None):
            return _infer_normalization(example.values, preprocessing)
        return preprocessing


def _parse_size(keyword: str, value: ImageSize) -> int | tuple[int, int] | None:
    if value is None:
        return None
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    if not (match := re.fullmatch(r"\s*(\d+)\s*(?:[xX×]\s*(\d+)\s*)?", text)):
        raise DemurError(f"{format_option(keyword)} is {text!r}; expected N or HxW in pixels, such as 224 or 192x256")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _parse_numbers(keyword: str, value: Numbers) -> tuple[float, ...] | None:
    if value is None:
        return None
    try:
        return tuple(map(float, value.split(",") if isinstance(value, str) else np.ravel(value)))
    except ValueError:
        raise DemurError(f"{format_option(keyword)} is {value!r}; expected numbers separated by commas") from None


def _infer_normalization(values: np.ndarray, preprocessing: Preprocessing) -> Preprocessing:
    """Return the common normalization whose inverse maps `values` to 8-bit integers, or else one for tensors only."""

    def with_normalization(mean: float, std: float) -> Preprocessing:
        return replace(preprocessing, mean=(mean,) * preprocessing.channels, std=(std,) * preprocessing.channels)

    for candidate in (with_normalization(0.0, 1.0), preprocessing, with_normalization(0.5, 0.5)):
        pixels = candidate.to_pixel_values(values)
        if np.abs(pixels - np.rint(pixels).clip(0, 255)).max() < _INTEGER_TOLERANCE and pixels.std() > 0:
            return candidate
    value_range = float(np.ptp(values)) or 1.0  # the pixel operations of the training recipes still need a range
    return replace(with_normalization(-float(values.min()) / value_range, 1 / value_range), tensors_only=True)
