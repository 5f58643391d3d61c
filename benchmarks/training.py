"""The training speed of the `dual` recipe, compared with a direct implementation of Narayanaswamy et al.

The reference applies AugMix to one Pillow image at a time, draws 10,000 Gaussian samples per class, and uses float32.
"""

import random
import time
from collections import deque
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import demur
from benchmarks.common import (
    DEVICE,
    WORKLOAD_SCALE,
    format_speedup,
    get_work_directory,
    measure_command,
    print_table,
    start_timing,
    time_call,
    to_flags,
    write_jpeg_dataset,
)
from demur.io.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from demur.models.torch.modules import WideResNet
from demur.training.trainer import Trainer

CLASS_COUNT, BATCH_SIZE, EPOCHS = 6, 128, 3
_normalize = transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)
_to_input = transforms.Compose([transforms.ToTensor(), _normalize])


def _apply_random_operation(image: Image.Image) -> Image.Image:
    magnitude = random.uniform(0.1, 11) / 10
    signed_magnitude = random.choice([-magnitude, magnitude])
    shear, shift = 0.3 * signed_magnitude, image.width * signed_magnitude / 3

    def warp(*matrix: float) -> Image.Image:
        return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)

    enhancers = ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Brightness, ImageEnhance.Sharpness
    operations = [
        lambda: ImageOps.autocontrast(image),
        lambda: ImageOps.equalize(image),
        lambda: ImageOps.posterize(image, max(1, 4 - int(4 * magnitude))),
        lambda: ImageOps.solarize(image, 256 - int(256 * magnitude)),
        lambda: image.rotate(30 * signed_magnitude, Image.Resampling.BILINEAR),
        lambda: warp(1, shear, 0, 0, 1, 0),
        lambda: warp(1, 0, 0, shear, 1, 0),
        lambda: warp(1, 0, shift, 0, 1, 0),
        lambda: warp(1, 0, 0, 0, 1, shift),
        *(lambda enhancer=enhancer: enhancer(image).enhance(1.8 * magnitude + 0.1) for enhancer in enhancers),
    ]
    return random.choice(operations)()


def _apply_augmix_jigsaw(image: Image.Image) -> Tensor:
    """Return the normalized (3, H, W) image after AugMix and a shuffle of its 4 × 4 tiles."""
    chains = []
    for weight in np.random.dirichlet([1] * 3):
        chain = image
        for _ in range(random.randint(1, 3)):
            chain = _apply_random_operation(chain)
        chains.append(weight * _to_input(chain))
    mixed = torch.lerp(_to_input(image), sum(chains), random.random())
    tiles = [tile for row in mixed.chunk(4, 1) for tile in row.chunk(4, 2)]
    random.shuffle(tiles)
    return torch.cat([torch.cat(tiles[start : start + 4], 2) for start in range(0, 16, 4)], 1)


def _apply_random_convolution(images: Tensor) -> Tensor:
    layer = nn.Conv2d(3, 3, random.randrange(9, 20, 2), padding="same").requires_grad_(False).to(images.device)
    nn.init.kaiming_normal_(layer.weight)
    black, white = (_normalize(torch.full((3, 1, 1), value)).to(images.device) for value in (0.0, 1.0))
    return layer(images).clamp(black, white)


def _sample_latent_inliers(queues: list[deque[Tensor]]) -> Tensor:
    """Return the 64 least likely of 10,000 draws from each class's Gaussian, with a tied covariance."""
    class_features = [torch.stack(list(queue)) for queue in queues]
    centered = torch.cat([features - features.mean(0) for features in class_features])
    covariance = centered.T @ centered / len(centered) + 1e-3 * torch.eye(centered.shape[1], device=centered.device)
    tails = []
    for features in class_features:
        gaussian = torch.distributions.MultivariateNormal(features.mean(0), covariance)
        samples = gaussian.sample((10_000,))
        tails.append(samples[gaussian.log_prob(samples).topk(64, largest=False).indices])
    return torch.cat(tails)


def _collate(batch: list[tuple[Image.Image, int]]) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the images, their labels and, for half of the batches, jigsaw outliers."""
    images, labels = zip(*batch, strict=True)
    outliers = torch.stack([_apply_augmix_jigsaw(image) for image in images]) if random.random() < 0.5 else None
    return torch.stack([_to_input(image) for image in images]), torch.tensor(labels), outliers


class ReferenceTrainer:
    """An unoptimized training loop for `dual` on WideResNet-40-2."""

    def __init__(self, root: Path) -> None:
        dataset = ImageFolder(root, transforms.RandomAffine(15, (0.05, 0.05)))
        worker_count = 8 if DEVICE.type == "cuda" else 0
        self.loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=worker_count, collate_fn=_collate)
        self.model = WideResNet(len(dataset.classes)).to(DEVICE)
        for block in self.model.blocks:
            block.dropout = nn.Dropout(0.3)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3, (0.9, 0.98), weight_decay=5e-4)
        self.head, self.model.fc = self.model.fc, nn.Identity()
        self.queues: list[deque[Tensor]] = [deque(maxlen=250) for _ in dataset.classes]

    def train_epoch(self) -> float:
        """Train for one epoch, and return the loss of the last batch."""
        for images, labels, jigsaws in self.loader:
            images = images.to(DEVICE)
            outliers = _apply_random_convolution(images) if jigsaws is None else jigsaws.to(DEVICE)
            features = self.model(torch.cat([images, outliers]))
            for row, label in zip(features.detach(), labels.tolist(), strict=False):
                self.queues[label].append(row)
            logits, outlier_logits = self.head(features).chunk(2)
            inlier_logits = self.head(_sample_latent_inliers(self.queues))
            loss = F.cross_entropy(logits, labels.to(DEVICE))
            loss += 0.1 * F.relu(20 - inlier_logits.logsumexp(1)).square().mean()
            loss += 0.1 * F.relu(outlier_logits.logsumexp(1) - 7).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return loss.item()


def run_training(image_count: int = 384 * min(WORKLOAD_SCALE, 10)) -> None:
    """Time the `dual` recipe on WideResNet-40-2, with about IMAGE_COUNT training images per epoch."""
    start_timing()
    reference = ReferenceTrainer(write_jpeg_dataset(image_count, 32, CLASS_COUNT).root)
    reference_rate = image_count / time_call(reference.train_epoch, 2)
    epoch_rates, train_epoch = [], Trainer.train_epoch

    def time_epoch(trainer: Trainer, *arguments: Any) -> float:
        start = time.perf_counter()
        loss = train_epoch(trainer, *arguments)
        epoch_rates.append(len(trainer.prepared.splits.fit) / (time.perf_counter() - start))
        return loss

    # demur trains on about 70% of the images. The 2% margin keeps that just under a whole number of batches.
    root = write_jpeg_dataset(image_count * 10 // 7 - image_count // 48, 32, CLASS_COUNT).root
    options = {"backbone": "wrn-40-2", "recipe": "dual", "epochs": EPOCHS, "batch_size": BATCH_SIZE}
    options["detectors"] = "energy"
    with mock.patch.object(Trainer, "train_epoch", time_epoch):
        fit_count = demur.train(root, **options).info()["history"]["images"]["fit"]
    seconds = measure_command("train", root, "-o", get_work_directory() / "dual.demur", *to_flags(options)).seconds
    rate = max(epoch_rates[1:])  # the first epoch is a warm-up
    rows = [
        ["demur, one epoch", f"Whole command, {EPOCHS} epochs", "Reference, one epoch"],
        [f"{rate:.1f}", f"{EPOCHS * fit_count / seconds:.1f}", format_speedup(rate, reference_rate)],
    ]
    print_table(f"Training images per second, dual on WideResNet-40-2, batches of {BATCH_SIZE}", rows)
