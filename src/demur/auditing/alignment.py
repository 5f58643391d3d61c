"""Image registration for near-duplicate detection, invariant to recompression, scale, crops, flips and 90° rotations.

Images are square and grayscale, with shape (N, S, S). Two cells of one type share their outline; only duplicates also
share their high-frequency detail and their shading.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

IMAGE_SIZE = 48
_DESCRIPTOR_SIZE, _SHADING_SIZE = 16, 8
_CROP_LENGTHS, _CROP_STRIDE = (1, 0.9, 0.8, 0.7, 0.6), 0.05  # as fractions of a side
_REFINEMENT_SCHEDULE = ((3, 3), (2, 3))  # (downsampling factor, Gauss-Newton steps)
_NOISE_FLOOR = 0.3  # in gray levels: weaker detail is quantization noise


class CoarseAlignment(NamedTuple):
    """For N pairs: the descriptors' correlation, the query's orientation (0 to 7), and its box in the reference.

    A box is (half width, half height, center x, center y), in coordinates where the reference spans [−1, 1].
    """

    correlation: Tensor
    orientation: Tensor
    box: Tensor

    def select(self, rows: np.ndarray | list[int]) -> "CoarseAlignment":
        return CoarseAlignment(*(values[rows] for values in self))


class AlignmentMetrics(NamedTuple):
    """For N aligned pairs: the detail's correlation, the shading's RMSE in gray levels, and the crop's area."""

    similarity: Tensor
    shading_error: Tensor
    area_fraction: Tensor


def resize_images(images: Tensor, size: int) -> Tensor:
    return F.interpolate(images[:, None], (size, size), mode="bilinear", antialias=True)[:, 0]


def compute_descriptors(images: Tensor) -> Tensor:
    """Return the (N, 16, 16) high-pass images that `search_alignment` compares."""
    return _extract_detail(resize_images(images, _DESCRIPTOR_SIZE))


def search_alignment(queries: Tensor, references: Tensor) -> CoarseAlignment:
    """Return the best of all orientations of each query descriptor on a grid of crops of its reference descriptor.

    A crop is R·reference·Cᵀ for two resampling matrices R and C, so a few matrix products give all correlations.
    """
    spans, matrices = _build_crop_grid()
    oriented = F.normalize(_stack_orientations(queries).flatten(2), dim=2).unflatten(2, queries.shape[1:])
    row_crops = torch.einsum("rik,nkl->nril", matrices, references)
    products = torch.einsum("noij,nril->norjl", oriented, row_crops).flatten(3) @ matrices.flatten(1).T
    squared_norms = (row_crops.mT @ row_crops).flatten(2) @ (matrices.mT @ matrices).flatten(1).T
    correlation, best_index = (products * (squared_norms + 1e-6).rsqrt()[:, None]).flatten(1).max(1)
    orientation, row, column = torch.unravel_index(best_index, products.shape[1:])
    return CoarseAlignment(correlation, orientation, torch.stack([spans[column], spans[row]], 2).flatten(1))


def refine_and_compare(queries: Tensor, references: Tensor, alignment: CoarseAlignment) -> AlignmentMetrics:
    """Refine `alignment` from coarse to fine on (N, 48, 48) images, and return the metrics of the aligned pairs."""
    queries, box = _stack_orientations(queries)[torch.arange(len(queries)), alignment.orientation], alignment.box
    for factor, step_count in _REFINEMENT_SCHEDULE:
        query_detail = _extract_detail(resize_images(queries, IMAGE_SIZE // factor))
        for _ in range(step_count):
            box = _update_box(query_detail, _extract_detail(F.avg_pool2d(_crop_images(references, box), factor)), box)
    crops = _crop_images(references, box)
    query_rows, crop_rows = (
        _extract_detail(_apply_gaussian_blur(images, 0.6)).flatten(1) for images in (queries, crops)
    )
    shading_error = F.avg_pool2d(queries - crops, IMAGE_SIZE // _SHADING_SIZE).square().mean((1, 2)).sqrt()
    return AlignmentMetrics(F.cosine_similarity(query_rows, crop_rows), shading_error, box[:, 0] * box[:, 1])


def _update_box(queries: Tensor, crops: Tensor, box: Tensor) -> Tensor:
    """Return the (N, 4) boxes after one Gauss-Newton step on the squared difference (Lucas-Kanade)."""
    size = queries.shape[1]
    gradient_y, gradient_x = torch.gradient((queries + crops) / 2, spacing=2 / size, dim=(1, 2))
    centers = _compute_pixel_centers(size)
    jacobian = torch.stack([gradient_x * centers, gradient_y * centers[:, None], gradient_x, gradient_y], 1).flatten(2)
    step = torch.linalg.solve(jacobian @ jacobian.mT + torch.eye(4), jacobian @ (queries - crops).flatten(1)[..., None])
    return box + step[..., 0].clamp(-0.1, 0.1) * box[:, :2].repeat(1, 2)


def _crop_images(images: Tensor, box: Tensor) -> Tensor:
    columns, rows = (_build_resampling_matrices(box[:, axis], box[:, axis + 2], IMAGE_SIZE) for axis in (0, 1))
    return rows @ images @ columns.mT


def _compute_pixel_centers(size: int) -> Tensor:
    return (2 * torch.arange(size) + 1) / size - 1


def _build_resampling_matrices(half_lengths: Tensor, span_centers: Tensor, size: int) -> Tensor:
    """Return (N, size, size) matrices that stretch a span of an axis to its full length by linear interpolation."""
    pixel_centers = _compute_pixel_centers(size)
    sample_points = span_centers[:, None] + half_lengths[:, None] * pixel_centers
    sample_points = sample_points.clamp(pixel_centers[0], pixel_centers[-1])
    return (sample_points[..., None] - pixel_centers).abs_().mul_(-size / 2).add_(1).relu_()


@cache
def _build_crop_grid() -> tuple[Tensor, Tensor]:
    """Return the candidate spans of one axis, as (half length, center) rows, and their resampling matrices."""
    spans = torch.tensor(
        [
            (length, center)
            for length in _CROP_LENGTHS
            for center in np.linspace(length - 1, 1 - length, 1 + round((1 - length) / _CROP_STRIDE)).tolist()
        ]
    )
    return spans, _build_resampling_matrices(spans[:, 0], spans[:, 1], _DESCRIPTOR_SIZE)


def _stack_orientations(images: Tensor) -> Tensor:
    """Return the (N, 8, S, S) flips and 90° rotations of each image, the identity first."""
    return torch.stack([view.flip(axes) for view in (images, images.mT) for axes in ((), (2,), (1,), (1, 2))], 1)


def _apply_gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    indices = torch.arange(images.shape[1])
    weights = (-((indices[:, None] - indices) / sigma).square() / 2).exp()
    weights = F.normalize(F.threshold(weights, 1e-6, 0), p=1)
    return weights @ images @ weights.T


def _extract_detail(images: Tensor, sigma: float = 1.5) -> Tensor:
    """Return high-pass images with local contrast normalization, so that borders or lettering do not dominate."""
    detail = images - _apply_gaussian_blur(images, sigma)
    energy = _apply_gaussian_blur(detail.square(), 2 * sigma)
    return detail * (energy + 0.05 * energy.mean((1, 2), keepdim=True) + _NOISE_FLOOR**2).rsqrt()
