"""Latent samples from the low-likelihood tails of class-conditional Gaussians, as in VOS (Du et al., 2022)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

QUEUE_SIZE, DRAW_COUNT, TAIL_SAMPLE_COUNT, RIDGE = 250, 10_000, 64, 1e-3


def sample_gaussian_tails(
    means: Tensor, covariance: Tensor, draw_count: int = DRAW_COUNT, sample_count: int = TAIL_SAMPLE_COUNT
) -> Tensor:
    """Return (classes, sample_count, D) samples, distributed as the least likely of `draw_count` draws per class.

    The density depends only on the whitened radius, so only the radii are drawn `draw_count` times.
    """
    class_count, width = means.shape
    degrees = torch.full((class_count, draw_count), float(width), device=means.device)
    radii = torch.distributions.Chi2(degrees, validate_args=False).sample().topk(sample_count).values.sqrt()
    directions = F.normalize(torch.randn(class_count, sample_count, width, device=means.device), dim=2)
    cholesky_factor = torch.linalg.cholesky_ex(covariance).L.float()
    return means.float()[:, None] + (radii[..., None] * directions) @ cholesky_factor.T


class FeatureQueue(nn.Module):
    """A ring buffer of each class's last `QUEUE_SIZE` final features. It can be sampled before it is full."""

    features: Tensor
    counts: Tensor

    def __init__(self, class_count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("features", torch.zeros(class_count, QUEUE_SIZE + 1, width))  # the last slot is discarded
        self.register_buffer("counts", torch.zeros(class_count, dtype=torch.long))

    def add(self, features: Tensor, labels: Tensor) -> None:
        one_hot = (labels[:, None] == torch.arange(len(self.counts), device=labels.device)).long()
        indices = self.counts[labels] + (one_hot.cumsum(0) * one_hot).sum(1) - 1
        self.counts += one_hot.sum(0)
        slots = torch.where(indices >= self.counts[labels] - QUEUE_SIZE, indices % QUEUE_SIZE, QUEUE_SIZE)
        self.features[labels, slots] = features.detach().float()

    def estimate_gaussians(self) -> tuple[Tensor, Tensor]:
        """Return the (classes, D) means and their (D, D) tied covariance. An empty class gets the overall mean."""
        is_filled = (torch.arange(QUEUE_SIZE, device=self.counts.device) < self.counts[:, None])[..., None]
        features, counts = self.features[:, :QUEUE_SIZE].double() * is_filled, is_filled.sum(1)
        means = torch.where(counts > 0, features.sum(1) / counts.clamp(min=1), features.sum((0, 1)) / counts.sum())
        residuals = ((features - means[:, None]) * is_filled).flatten(0, 1)
        covariance = residuals.T @ residuals / counts.sum()
        # In float64, and with a ridge that grows with the features, it is always positive definite.
        covariance.diagonal().add_(RIDGE + 1e-12 * covariance.trace())
        return means, covariance

    def sample(self) -> Tensor:
        return sample_gaussian_tails(*self.estimate_gaussians()).flatten(0, 1)
