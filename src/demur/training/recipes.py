"""Training recipes, which differ in their sources of inliers and outliers, and the loss that they share."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from demur.detectors.base import compute_energy
from demur.models.extractor import Normalizer
from demur.models.torch.extractor import TorchExtractor
from demur.models.torch.session import use_precision
from demur.models.torch.tracing import get_logits
from demur.nn.sampling import FeatureQueue
from demur.nn.transforms import apply_augmix, generate_pixel_outliers, warp_affine

INLIER_MARGIN, OUTLIER_MARGIN, MARGIN_WEIGHT = -20.0, -7.0, 0.1
INLIER_SEVERITY = 3
_MAX_JITTER = torch.tensor([15, 0, 0, 0.05, 0.05])


@dataclass(frozen=True)
class Recipe:
    """`inliers` is `images`, `augmix` or `latent`; `outliers` is `pixel`, `latent` or `user`.

    `score` is the detector that the recipe trains for, and `divided_head` selects G-ODIN's head. A `frozen` recipe
    takes no gradient step: it fits the classifier of `fit` on pretrained features, with test-time augmentation.
    """

    inliers: str | None = None
    outliers: str | None = None
    score: str = "energy"
    divided_head: bool = False
    frozen: bool = False

    @property
    def has_margins(self) -> bool:
        return self.outliers is not None


RECIPES = {
    "views": Recipe(score="fusion", frozen=True),
    "plain": Recipe(),
    "dual": Recipe("latent", "pixel"),
    "vos": Recipe("images", "latent"),
    "vos++": Recipe("augmix", "latent"),
    "nda": Recipe("images", "pixel"),
    "nda++": Recipe("augmix", "pixel"),
    "outlier-exposure": Recipe("images", "user"),
    "g-odin": Recipe(score="g-odin", divided_head=True),
}


def compute_margin_loss(inlier_logits: Tensor, outlier_logits: Tensor) -> Tensor:
    """Return the squared hinge loss on inlier energies above -20 and on outlier energies below -7."""
    inlier_excess = (compute_energy(inlier_logits) - INLIER_MARGIN).relu()
    outlier_deficit = (OUTLIER_MARGIN - compute_energy(outlier_logits)).relu()
    return MARGIN_WEIGHT * (inlier_excess.square().mean() + outlier_deficit.square().mean())


def apply_jitter(pixel_values: Tensor) -> Tensor:
    """Rotate by up to 15° and shift by up to 5%, without the blur or black corners that a network could learn from."""
    return warp_affine(pixel_values, (2 * torch.rand(len(pixel_values), 5) - 1) * _MAX_JITTER, "nearest", "reflection")


def synthesize_images(
    recipe: Recipe, pixel_values: Tensor, normalizer: Normalizer, user_outliers: Tensor | None
) -> dict[str, Tensor]:
    """Return the recipe's pixel-space `inliers` and `outliers`, if any, as (N, C, H, W) values from 0 to 255."""
    images = {}
    if recipe.inliers == "augmix":
        images["inliers"] = apply_augmix(pixel_values, INLIER_SEVERITY)
    if recipe.outliers == "pixel":
        images["outliers"] = generate_pixel_outliers(pixel_values, normalizer)
    elif recipe.outliers == "user" and user_outliers is not None:
        images["outliers"] = apply_jitter(normalizer.invert(normalizer(user_outliers)))
    return images


class TrainingObjective(nn.Module):
    """A model with its recipe's loss. Images, inliers and outliers share one forward pass and its batch statistics."""

    class_weights: Tensor

    def __init__(self, extractor: TorchExtractor, recipe: Recipe, class_frequencies: Tensor, precision: str) -> None:
        super().__init__()
        self.model, self.layout, self.recipe, self.precision = extractor.model, extractor.layout, recipe, precision
        self.normalizer = Normalizer(extractor.preprocessing)
        self.register_buffer("class_weights", 1 - class_frequencies.float())
        is_latent = "latent" in (recipe.inliers, recipe.outliers)
        self.queue = FeatureQueue(len(class_frequencies), self.head.weight.shape[1]) if is_latent else None

    @property
    def head(self) -> Any:
        return self.model.get_submodule(self.layout.head_name or "")

    def compute_logits(self, images: Tensor) -> Tensor:
        with use_precision(images.device, self.precision):
            output = self.model(images.contiguous(memory_format=torch.channels_last))
        return get_logits(output, self.layout.logits_index).float()

    def forward(self, pixels: Tensor, labels: Tensor, user_outliers: Tensor | None, use_margins: bool) -> Tensor:
        pixel_values = apply_jitter(self.normalizer.invert(self.normalizer(pixels)).clamp(0, 255))
        # Outliers are included from the first epoch, so that batch statistics do not shift when the margins start.
        synthetic = synthesize_images(self.recipe, pixel_values, self.normalizer, user_outliers)
        if "inliers" in synthetic:
            # Augmented inliers are treated as training images throughout. If the queue lacked them, latent outliers
            # would not raise their energy, and any image that looks augmented would score as the most in-distribution.
            labels = labels.repeat(2)
        head_inputs: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, args: head_inputs.append(args[0])):
            logits = self.compute_logits(self.normalizer.normalize(torch.cat([pixel_values, *synthetic.values()])))
        inlier_logits, outlier_logits = logits.tensor_split([len(labels)])
        loss = F.cross_entropy(inlier_logits, labels, self.class_weights)
        if self.queue is not None:
            self.queue.add(head_inputs[0][: len(labels)].flatten(1), labels)
        if not (use_margins and self.recipe.has_margins):
            return loss
        if self.queue is not None:
            tail_logits = F.linear(self.queue.sample(), self.head.weight.flatten(1), self.head.bias)
            if self.recipe.inliers == "latent":
                return loss + compute_margin_loss(tail_logits, outlier_logits)
            outlier_logits = tail_logits
        return loss + compute_margin_loss(inlier_logits, outlier_logits)
