"""Detectors with input perturbation: they score x - ε sign(∇ score(x)), at the cost of further passes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from demur import metrics
from demur.detectors.base import APPEARANCE_REASON, Detector, FeatureBatch, TuningData, compute_msp_score
from demur.errors import format_option
from demur.models.classifier import ModelSpec, Pipeline
from demur.models.extractor import LinearHead
from demur.models.features import Features
from demur.stats.accumulators import Moments, Statistics
from demur.stats.modules import MahalanobisDistance


def _score_perturbed(
    pipeline: Pipeline,
    images: Tensor,
    score: Callable[[Tensor], Tensor],
    step_sizes: Sequence[float],
    score_first_pass: Callable[[], Tensor] | None = None,
    use_log: bool = False,
) -> Tensor:
    """Return the (N, steps) `score` of `images` after a descent step of each size, a fraction of the pixel range.

    `score_first_pass` saves a forward pass if the first one kept its autograd graph. `use_log` differentiates the
    logarithm of the score, whose gradient has the same sign and does not vanish.
    """
    with torch.enable_grad():
        if score_first_pass and images.requires_grad:
            scores = score_first_pass()
        else:
            images = images.detach().requires_grad_()
            scores = score(images)
        (gradient,) = torch.autograd.grad(((scores + 1e-30).log() if use_log else scores).sum(), images)
    with torch.no_grad():
        direction = gradient.sign() * pipeline.extractor_session.get_pixel_range()
        return torch.stack([score(images.detach() - size * direction) if size else scores for size in step_sizes], 1)


def _measure_separation(id_scores: Tensor, ood_scores: Tensor) -> tuple[float, float]:
    return metrics.tnr_at_tpr(id_scores, ood_scores), metrics.auroc(id_scores, ood_scores)


class PerturbationDetector(Detector):
    """`score` perturbs the input by `step_size`. `forward` gives the unperturbed score, which saliency maps explain."""

    requires_gradients = True
    max_tuning_images = 200  # each costs several passes
    step_size: Tensor


class GridSearchDetector(PerturbationDetector):
    """Tuned by grid search on real outliers. A benchmark reuses the grid scores for several sets of outliers."""

    def compute_grid_scores(self, features: Features, pipeline: Pipeline) -> Tensor:
        """Return the (N, grid points, ...) scores under every combination of hyperparameters."""
        raise NotImplementedError

    def select_hyperparameters(self, id_scores: Tensor, ood_scores: Tensor) -> Callable[[Tensor], Tensor]:
        """Register the best-separating grid point, and return the function from grid scores to its (N,) scores."""
        raise NotImplementedError

    def measure(self, features: Features, pipeline: Pipeline) -> Features:
        return {"candidates": self.compute_grid_scores(features, pipeline)}

    def tune(self, tuning: TuningData) -> None:
        if tuning.ood_measurements is not None:
            self.select_hyperparameters(tuning.id_measurements["candidates"], tuning.ood_measurements["candidates"])


class Odin(GridSearchDetector):
    """ODIN (Liang et al., 2018): 1 - max(softmax(z / T)), for the (N, C) logits z of the perturbed input. T is 1,000
    and ε is 0.0014, unless outliers are given for a grid search."""

    required_features = ("images", "logits")
    requires_softmax = reuses_gradients = True
    temperatures = (1.0, 10.0, 100.0, 1000.0)
    step_sizes = (0.0, 0.0005, 0.001, 0.0014, 0.002, 0.0024, 0.005, 0.01, 0.05, 0.1, 0.2)
    temperature: Tensor

    def fit(self, statistics: Statistics, head: LinearHead | None) -> None:
        self.register_buffers(temperature=torch.tensor(1000.0), step_size=torch.tensor(0.0014))

    def forward(self, features: Features) -> Tensor:
        return compute_msp_score(features["logits"] / self.temperature)

    def score(self, features: Features, pipeline: Pipeline) -> Tensor:
        return self._score_steps(features, pipeline, float(self.temperature), [float(self.step_size)])[:, 0]

    def _score_steps(
        self, features: Features, pipeline: Pipeline, temperature: float, sizes: Sequence[float]
    ) -> Tensor:
        def score_images(images: Tensor) -> Tensor:
            return compute_msp_score(pipeline.forward_inputs(images, ["logits"])["logits"] / temperature)

        def score_first_pass() -> Tensor:
            return compute_msp_score(features["logits"] / temperature)

        return _score_perturbed(pipeline, features["images"], score_images, sizes, score_first_pass, use_log=True)

    def compute_grid_scores(self, features: Features, pipeline: Pipeline) -> Tensor:
        return torch.cat([self._score_steps(features, pipeline, t, self.step_sizes) for t in self.temperatures], 1)

    def select_hyperparameters(self, id_scores: Tensor, ood_scores: Tensor) -> Callable[[Tensor], Tensor]:
        grid = list(product(self.temperatures, self.step_sizes))
        best = max(range(len(grid)), key=lambda index: _measure_separation(id_scores[:, index], ood_scores[:, index]))
        temperature, step_size = grid[best]
        self.register_buffers(temperature=torch.tensor(temperature), step_size=torch.tensor(step_size))
        return lambda grid_scores: grid_scores[:, best]


class GeneralizedOdin(PerturbationDetector):
    """Generalized ODIN (Hsu et al., 2020): -max(h), for the (N, C) cosines h that its head gives for the perturbed
    input. ε minimizes the mean score of held-out ID images."""

    required_features = ("images", "head_cosines")
    step_sizes = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08)

    @classmethod
    def find_incompatibility(cls, model_spec: ModelSpec) -> str | None:
        if "head_cosines" not in model_spec.feature_names:
            return f"it needs a network trained with {format_option('recipe', 'g-odin')}"
        return super().find_incompatibility(model_spec)

    def forward(self, features: Features) -> Tensor:
        return -features["head_cosines"].amax(1)

    def score(self, features: Features, pipeline: Pipeline) -> Tensor:
        return self._score_steps(features, pipeline, [float(self.step_size)])[:, 0]

    def _score_steps(self, features: Features, pipeline: Pipeline, sizes: Sequence[float]) -> Tensor:
        def score_images(images: Tensor) -> Tensor:
            return self(pipeline.forward_inputs(images, ["head_cosines"]))

        return _score_perturbed(pipeline, features["images"], score_images, sizes)

    def measure(self, features: Features, pipeline: Pipeline) -> Features:
        return {"scores": self._score_steps(features, pipeline, self.step_sizes)}

    def tune(self, tuning: TuningData) -> None:
        best = int(tuning.id_measurements["scores"].mean(0).argmin())
        self.register_buffers(step_size=torch.tensor(self.step_sizes[best]))


class LayerMahalanobis(GridSearchDetector):
    """The Mahalanobis feature ensemble (Lee et al., 2018): wᵀd + b, for the (N, layers) Mahalanobis scores d of each
    layer's channel means, each after its own perturbation. w and b come from a logistic regression on real outliers,
    and ε from cross-validation on the same images."""

    required_features = ("images", "means")
    fitting_features = ("means",)
    reasons = (APPEARANCE_REASON,)
    requires_outliers, supports_cross_fitting = True, False
    step_sizes = (0.0, 0.0005, 0.001, 0.0014, 0.002, 0.005, 0.01)
    weights: Tensor
    bias: Tensor

    def __init__(self, model_spec: ModelSpec) -> None:
        super().__init__(model_spec)
        self.layer_channels = list(model_spec.layer_channels["means"])
        self.layers: Any = nn.ModuleList(MahalanobisDistance() for _ in self.layer_channels)

    def compute_statistics(self, batch: FeatureBatch) -> Statistics:
        layers, class_count = batch.features["means"].split(self.layer_channels, 1), self.model_spec.class_count
        return {str(index): Moments.from_rows(means, batch.labels, class_count) for index, means in enumerate(layers)}

    def fit(self, statistics: Statistics, head: LinearHead | None) -> None:
        for layer, moments in zip(self.layers, statistics.values(), strict=True):
            layer.fit(moments.nonempty_class_means, moments.compute_within_class_covariance())

    def forward(self, features: Features) -> Tensor:
        layers = zip(self.layers, features["means"].split(self.layer_channels, 1), strict=True)
        return torch.stack([layer(means).amin(1) for layer, means in layers], 1) @ self.weights + self.bias

    def score(self, features: Features, pipeline: Pipeline) -> Tensor:
        if not self.step_size:
            return self(features)
        return self._score_steps(features, pipeline, [float(self.step_size)])[:, 0] @ self.weights + self.bias

    def _score_steps(self, features: Features, pipeline: Pipeline, sizes: Sequence[float]) -> Tensor:
        """Return the (N, steps, layers) Mahalanobis scores."""

        def score_layer(index: int, images: Tensor) -> Tensor:
            return self.layers[index](pipeline.extractor_session.compute_layer_means(images, index)).amin(1)

        scorers = [partial(score_layer, index) for index in range(len(self.layers))]
        return torch.stack([_score_perturbed(pipeline, features["images"], scorer, sizes) for scorer in scorers], 2)

    def compute_grid_scores(self, features: Features, pipeline: Pipeline) -> Tensor:
        return self._score_steps(features, pipeline, self.step_sizes)

    def select_hyperparameters(self, id_scores: Tensor, ood_scores: Tensor) -> Callable[[Tensor], Tensor]:
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import cross_val_predict

        rows = torch.cat([id_scores, ood_scores]).double().numpy()
        is_ood, fold_count = np.arange(len(rows)) >= len(id_scores), min(3, len(id_scores), len(ood_scores))
        center, scale = rows[~is_ood].mean(0), rows[~is_ood].std(0) + 1e-3 * rows.std(0) + 1e-12
        rows = (rows - center) / scale
        regression = LogisticRegression(class_weight="balanced", max_iter=2000)

        def validate_step(index: int) -> tuple[float, float]:
            scores = cross_val_predict(regression, rows[:, index], is_ood, cv=fold_count, method="decision_function")
            return _measure_separation(torch.from_numpy(scores[~is_ood]), torch.from_numpy(scores[is_ood]))

        best = max(range(len(self.step_sizes)), key=validate_step) if fold_count > 1 else 0
        weights = regression.fit(rows[:, best], is_ood).coef_[0] / scale[best]
        bias = regression.intercept_[0] - weights @ center[best]
        self.register_buffers(step_size=torch.tensor(self.step_sizes[best]))
        self.register_buffers(weights=torch.tensor(weights), bias=torch.tensor(bias))
        return lambda grid_scores: grid_scores[:, best] @ self.weights + self.bias
