"""Torch modules that are fitted in closed form and hold their parameters as buffers."""

import copy
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from demur.stats.accumulators import Moments

MAX_RANK = 384
_OVERSAMPLING, _POWER_ITERATIONS = 16, 3
_RIDGE = 1e-6  # only keeps a singular covariance invertible
_MIN_STD = 1e-6  # a column that varies less than this is left unscaled


class FittedModule(nn.Module):
    """A module whose buffers are created by fitting or loading, since their shapes are not known in advance."""

    def register_buffers(self, **tensors: Tensor) -> None:
        """Register each tensor as a contiguous buffer. Floating-point tensors become float32."""
        for name, tensor in tensors.items():
            self.register_buffer(name, (tensor.float() if tensor.is_floating_point() else tensor).contiguous())

    def restore_buffers(self, state_dict: Mapping[str, Tensor]) -> Self:
        for key, tensor in state_dict.items():
            module_name, _, name = key.rpartition(".")
            self.get_submodule(module_name).register_buffer(name, tensor)
        return self


def copy_to_device[M: nn.Module](module: M, device: torch.device) -> M:
    """Return a copy of the CPU `module` on `device`, or the module itself if `device` is the CPU."""
    return module if device.type == "cpu" else copy.deepcopy(module).to(device)


def compute_eigenpairs(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ascending eigenvalues and the eigenvectors of `symmetric`. Only its lower triangle is read."""
    try:
        return torch.linalg.eigh(symmetric)
    except torch.linalg.LinAlgError:  # float32 can fail to converge where many eigenvalues are equal
        values, vectors = torch.linalg.eigh(symmetric.double())
        return values.to(symmetric.dtype), vectors.to(symmetric.dtype)


def _compute_top_eigenpairs(symmetric: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` largest eigenpairs. For a large matrix, use randomized subspace iteration."""
    if len(symmetric) <= 2 * (count + _OVERSAMPLING):
        values, vectors = compute_eigenpairs(symmetric)
        return values[-count:], vectors[:, -count:]
    basis = torch.randn(len(symmetric), count + _OVERSAMPLING, generator=torch.Generator().manual_seed(0))
    for _ in range(_POWER_ITERATIONS):
        basis = torch.linalg.qr(symmetric @ basis).Q
    values, vectors = compute_eigenpairs(basis.T @ symmetric @ basis)
    return values[-count:], basis @ vectors[:, -count:]


def compute_squared_distances(rows: Tensor, centers: Tensor) -> Tensor:
    """Return the (N, K) squared Euclidean distances from (N, D) `rows` to (K, D) `centers`."""
    return (rows.square().sum(1, keepdim=True) - 2 * rows @ centers.T + centers.square().sum(1)).clamp(min=0)


class MahalanobisDistance(FittedModule):
    """Maps (N, D) rows to their (N, K) squared Mahalanobis distances from K centers that share a covariance."""

    origin: Tensor
    whitening_matrix: Tensor
    centers: Tensor  # whitened

    def fit(self, centers: Tensor, covariance: Tensor) -> None:
        variances, eigenvectors = torch.linalg.eigh(covariance)
        variances = variances.clamp(min=0)
        mean_variance = variances.mean() if variances.mean() > 1e-12 else 1.0
        matrix, origin = eigenvectors * ((1 - _RIDGE) * variances + _RIDGE * mean_variance).rsqrt(), centers.mean(0)
        self.register_buffers(origin=origin, whitening_matrix=matrix, centers=(centers - origin) @ matrix)

    def forward(self, rows: Tensor) -> Tensor:
        return compute_squared_distances((rows - self.origin) @ self.whitening_matrix, self.centers)


class LowRankMahalanobisDistance(FittedModule):
    """Maps (N, D) rows to their (N,) squared Mahalanobis distances from the mean, under a shrunk correlation matrix.

    All but the `MAX_RANK` principal directions share one variance, which bounds the cost for wide layers.
    """

    origin: Tensor
    scale: Tensor
    eigenvectors: Tensor
    precisions: Tensor
    residual_precision: Tensor

    def fit(self, moments: Moments, shrinkage: float = 0.05, rows_per_rank: int = 1) -> Self:
        """Fit with at most one principal direction for every `rows_per_rank` rows."""
        std = moments.compute_clamped_std()
        correlation = (moments.compute_covariance() / std.outer(std)).float()
        width, trace = len(correlation), correlation.trace().clamp(min=0)
        rank = min(MAX_RANK, width, max(1, int(moments.count) // rows_per_rank))
        variances, eigenvectors = _compute_top_eigenpairs(correlation, rank)
        variances, floor = variances.clamp(min=0), shrinkage * (trace / width).clamp(min=1e-3)
        residual_variance = (trace - variances.sum()).clamp(min=0) / max(1, width - len(variances))
        precisions = 1 / ((1 - shrinkage) * variances + floor)
        residual_precision = (len(variances) < width) / ((1 - shrinkage) * residual_variance + floor)
        self.register_buffers(origin=moments.mean, scale=std, eigenvectors=eigenvectors)
        self.register_buffers(precisions=precisions, residual_precision=residual_precision)
        return self

    def forward(self, rows: Tensor) -> Tensor:
        standardized = (rows - self.origin) / self.scale
        squared_projections = (standardized @ self.eigenvectors).square()
        squared_residual = (standardized.square().sum(1) - squared_projections.sum(1)).clamp(min=0)
        return (squared_projections * self.precisions).sum(1) + self.residual_precision * squared_residual


class Standardizer(FittedModule):
    """Maps each column of scores to z-scores, by the mean and standard deviation that it was fitted to."""

    center: Tensor
    scale: Tensor

    def fit(self, scores: Tensor) -> None:
        std = scores.std(0, correction=0)
        self.register_buffers(center=scores.mean(0), scale=torch.where(std > _MIN_STD, std, 1.0))

    def forward(self, scores: Tensor) -> Tensor:
        return (scores - self.center) / self.scale
