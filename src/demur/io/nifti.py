"""Reading of NIfTI volumes as slices in DICOM's display orientation, for any order of the stored axes."""

import gzip
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from demur.errors import DemurError, import_optional
from demur.io.limits import check_image_size
from demur.io.pixels import convert_to_uint8, match_patient_axes
from demur.io.records import ReadContext

_VOXELS_PER_SLAB = 8_000_000
_MIN_ANISOTROPY = 1.5  # An axis with at least this many times the in-plane spacing is the acquisition axis.
_RAS_TO_LPS = (-1, -1, 1)
_NIFTI2_HEADER_SIZE = 540


def read(context: ReadContext) -> Iterator[np.ndarray]:
    """Yield uint8 slices from inferior to superior, posterior to anterior or left to right; in 4D, volume by volume."""
    nibabel = import_optional("nibabel", "volumes", "Reading NIfTI")
    stream, preprocessing = context.stream, context.preprocessing
    is_gzipped = stream.read(2) == b"\x1f\x8b"
    stream.seek(0)
    source: Any = gzip.GzipFile(fileobj=stream) if is_gzipped else stream
    size_field = source.read(4)
    is_nifti2 = _NIFTI2_HEADER_SIZE in (int.from_bytes(size_field, "little"), int.from_bytes(size_field, "big"))
    source.seek(0)
    image_class = nibabel.Nifti2Image if is_nifti2 else nibabel.Nifti1Image
    image = image_class.from_file_map({"image": nibabel.FileHolder(fileobj=source)}, mmap=False)
    shape = (*image.shape, 1, 1)[:3]
    volume_count = math.prod(image.shape[3:])
    voxels = image.dataobj.reshape((*shape, volume_count))
    if np.isnan(nibabel.io_orientation(image.affine)).any():
        raise DemurError("the volume's affine is degenerate, so its orientation is undefined")
    spacing = nibabel.affines.voxel_sizes(image.affine)
    patient_axes, steps = zip(*match_patient_axes(image.affine[:3, :3].T / spacing[:, None] * _RAS_TO_LPS), strict=True)
    axes = sorted(range(3), key=lambda axis: patient_axes[axis])
    z_axis = _select_slice_axis(axes, shape, spacing)
    x_axis, y_axis = (axis for axis in axes if axis != z_axis)
    check_image_size(shape[y_axis], shape[x_axis], shape[z_axis] * volume_count)
    slab_depth = max(1, _VOXELS_PER_SLAB // (shape[y_axis] * shape[x_axis]))

    def iter_planes() -> Iterator[np.ndarray]:
        for volume_index in range(volume_count):
            for start in range(0, shape[z_axis], slab_depth)[:: -steps[z_axis]]:
                region = [slice(start, start + slab_depth) if axis == z_axis else slice(None) for axis in range(3)]
                slab = voxels[(*region, volume_index)].transpose(z_axis, y_axis, x_axis)
                slab = slab[:: -steps[z_axis], :: steps[y_axis], :: steps[x_axis]]
                yield from structured_to_unstructured(slab) if slab.dtype.names else slab

    planes = convert_to_uint8(iter_planes, shape[z_axis] * volume_count, preprocessing.window)
    if not preprocessing.preserves_aspect_ratio:
        return planes
    return (preprocessing.resample_to_square_pixels(plane, (spacing[y_axis], spacing[x_axis])) for plane in planes)


def _select_slice_axis(axes: list[int], shape: tuple[int, ...], spacing: np.ndarray) -> int:
    """Return the array axis to slice along. `axes` are sorted by patient axis, so the last gives axial slices."""
    if singleton_axes := [axis for axis in axes if shape[axis] == 1]:
        return singleton_axes[-1]
    _, middle, coarsest = np.argsort(spacing).tolist()
    return coarsest if spacing[coarsest] >= _MIN_ANISOTROPY * spacing[middle] else axes[-1]
