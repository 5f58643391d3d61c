"""Conversion of decoded arrays for display: intensities to uint8, and slices to the standard orientation."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import permutations
from typing import NamedTuple

import numpy as np

from demur.errors import DemurError

type Window = tuple[float, float]
"""The (center, width) of a VOI window."""

# On a display, DICOM's patient axes run toward the left, the posterior and the inferior.
_DISPLAY_SIGNS = (1, 1, -1)


def rescale_to_uint8(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low` to 0 and `high` to 255, with clipping. If the range is empty, threshold at `low`."""
    if high <= low:
        return np.where(values > low, 255, 0).astype(np.uint8)
    scaled = np.subtract(values, low, dtype=np.result_type(values.dtype, np.float32))
    scaled *= 255 / (high - low)
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)


def apply_window(values: np.ndarray, window: Window, function: str = "LINEAR") -> np.ndarray:
    """Return uint8 values windowed by the VOI LUT function LINEAR, LINEAR_EXACT or SIGMOID (DICOM PS3.3 C.11.2)."""
    center, width = window
    if function == "SIGMOID":
        return rescale_to_uint8(np.tanh(2 * (values.astype(np.float32) - center) / width), -1, 1)
    if function != "LINEAR_EXACT" and width > 1:
        center, width = center - 0.5, width - 1
    return rescale_to_uint8(values, center - width / 2, center + width / 2)


def compute_value_range(planes: Iterable[np.ndarray]) -> tuple[float, float]:
    """Return the minimum and maximum of all planes, or (0, 0) if they are equal, which displays a positive as white."""
    extrema = [(plane.min(), plane.max()) for plane in map(validate_finite, planes)] or [(0, 0)]
    low, high = float(np.min(extrema)), float(np.max(extrema))
    return (low, high) if low < high else (0.0, 0.0)


def validate_finite(values: np.ndarray) -> np.ndarray:
    """Return `values`, or raise `DemurError` unless they are finite real numbers."""
    if values.dtype.kind not in "buif":
        raise DemurError(f"the pixels have dtype {values.dtype}; expected booleans, integers or floats")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise DemurError("some pixels are NaN or infinite")
    return values


def _drop_alpha(values: np.ndarray) -> np.ndarray:
    """Return an (H, W) array for a grayscale image, or an (H, W, 3) array for a color image."""
    if values.ndim == 2:
        return values
    if values.ndim != 3 or values.shape[2] > 4:
        raise DemurError(f"the pixels have shape {values.shape}; expected (H, W), or (H, W, C) with 1 to 4 channels")
    return values[..., 0] if values.shape[2] < 3 else values[..., :3]


def convert_to_uint8(
    iter_planes: Callable[[], Iterable[np.ndarray]], plane_count: int, window: Window | None
) -> Iterator[np.ndarray]:
    """Yield the planes of one file as uint8: unchanged, windowed, or rescaled from the file's value range.

    `iter_planes` is called a second time to find the range of several planes, so only one plane is in memory.
    """
    value_range = None
    for plane in map(_drop_alpha, iter_planes()):
        if plane.dtype == np.uint8:
            yield plane
        elif plane.dtype == bool:
            yield rescale_to_uint8(plane, 0, 1)
        elif window and plane.ndim == 2:
            yield apply_window(validate_finite(plane), window)
        else:
            if value_range is None:
                value_range = compute_value_range(map(_drop_alpha, iter_planes()) if plane_count > 1 else [plane])
            yield rescale_to_uint8(plane, *value_range)


class AxisOrientation(NamedTuple):
    """The patient axis (0 left, 1 posterior, 2 superior) of an array axis, and the step (±1) to display order."""

    axis: int
    step: int


def match_patient_axes(directions: np.ndarray) -> list[AxisOrientation]:
    """Return the closest patient axis for each row of the (3, 3) unit vectors `directions`, which may be oblique."""
    axes = max(permutations(range(3)), key=lambda axes: np.abs(directions[(0, 1, 2), axes]).sum())
    return [
        AxisOrientation(axis, 1 if direction[axis] * _DISPLAY_SIGNS[axis] > 0 else -1)
        for direction, axis in zip(directions, axes, strict=True)
    ]


class SliceOrientation(NamedTuple):
    """The orientations of a stored slice's horizontal and vertical axes, and its unit normal."""

    horizontal: AxisOrientation
    vertical: AxisOrientation
    normal: tuple[float, ...]

    def reorient(self, image: np.ndarray) -> np.ndarray:
        """Return the slice with anterior (axial) or superior at the top, and right or anterior on the left."""
        image = image[:: self.vertical.step, :: self.horizontal.step]
        return image if self.horizontal.axis < self.vertical.axis else image.swapaxes(0, 1)


@lru_cache(maxsize=64)
def compute_slice_orientation(cosines: tuple[float, ...]) -> SliceOrientation | None:
    """Return the orientation for ImageOrientationPatient, or None unless it has two nearly orthogonal directions."""
    if len(cosines) != 6:
        return None
    normal = np.cross(cosines[:3], cosines[3:])
    if not 0.9 < (norm := np.linalg.norm(normal)) < 1.1:
        return None
    horizontal, vertical, _ = match_patient_axes(np.array([cosines[:3], cosines[3:], normal]))
    return SliceOrientation(horizontal, vertical, tuple((normal / norm).tolist()))
