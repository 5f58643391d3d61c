"""Detectors that compare the Gram matrices of intermediate layers with their range on the training images."""

import torch
from torch import Tensor

from demur.detectors.base import APPEARANCE_REASON, Detector, FeatureBatch, TuningData
from demur.models.classifier import Pipeline
from demur.models.extractor import LinearHead
from demur.models.features import Features
from demur.stats.accumulators import ClassRanges, Statistics


class Gram(Detector):
    """Gram-OOD (Sastry and Oore, 2020): the sum over layers of δ / E[δ], with E[δ] from held-out ID images.

    A layer's deviation is δ = Σ |g - b| / (|b| + 1e-6), over the (N, orders, channels) row sums g of its Gram matrices
    of orders 1 to 9. b is g clamped to the range of the training images with the same predicted class.
    """

    required_features = fitting_features = ("power_row_sums", "logits")
    reasons = (APPEARANCE_REASON,)
    lower_bounds: Tensor
    upper_bounds: Tensor
    mean_deviations: Tensor

    def split_layers(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.split(list(self.model_spec.layer_channels[self.required_features[0]]), 1)

    def get_row_sums(self, features: Features) -> Tensor:
        return features["power_row_sums"]

    def compute_statistics(self, batch: FeatureBatch) -> Statistics:
        row_sums, predicted = self.get_row_sums(batch.features), batch.features["logits"].argmax(1)
        return {"ranges": ClassRanges.from_rows(row_sums, predicted, self.model_spec.class_count)}

    def fit(self, statistics: Statistics, head: LinearHead | None) -> None:
        low, high = statistics["ranges"].low, statistics["ranges"].high
        # A class that was never predicted gets the range of all classes.
        self.register_buffers(lower_bounds=torch.where(low.isinf(), low.amin(0), low))
        self.register_buffers(upper_bounds=torch.where(high.isinf(), high.amax(0), high))

    def compute_deviations(self, features: Features) -> Tensor:
        """Return the (N, layers) deviations δ."""
        row_sums, predicted = self.get_row_sums(features), features["logits"].argmax(1)
        clamped = torch.minimum(torch.maximum(row_sums, self.lower_bounds[predicted]), self.upper_bounds[predicted])
        channel_deviations = ((row_sums - clamped).abs() / (clamped.abs() + 1e-6)).sum(1)
        return torch.stack([layer.sum(1) for layer in self.split_layers(channel_deviations)], 1)

    def measure(self, features: Features, pipeline: Pipeline) -> Features:
        return {"deviations": self.compute_deviations(features)}

    def tune(self, tuning: TuningData) -> None:
        means = tuning.id_measurements["deviations"].mean(0)
        self.register_buffers(mean_deviations=torch.where(means > 0, means, 1.0))

    def forward(self, features: Features) -> Tensor:
        return (self.compute_deviations(features) / self.mean_deviations).sum(1)


class GramStar(Gram):
    """Gram-OOD* (Pacheco et al., 2020): Gram-OOD of order 1, on activation layers only. The (N, channels) row sums g
    of each layer are normalized for each image, to (g - min g) / (max g - min g)."""

    required_features = fitting_features = ("row_sums", "logits")

    def get_row_sums(self, features: Features) -> Tensor:
        shifted = (sums - sums.amin(1, keepdim=True) for sums in self.split_layers(features["row_sums"]))
        return torch.cat([sums / sums.amax(1, keepdim=True).clamp(min=1e-30) for sums in shifted], 1).unsqueeze(1)
