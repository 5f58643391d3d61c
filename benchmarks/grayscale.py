"""Detection on grayscale MedMNIST images, which the broad tasks do not include."""

from pathlib import Path
from typing import Any

import numpy as np

import demur
from benchmarks.common import TINY_BACKBONE, DataDirectory, TinyModel


def run_grayscale(
    data: DataDirectory, train_count: int = 400, test_count: int = 150, tiny_model: TinyModel = False
) -> None:
    """Detect inverted chest X-rays, and a novel class when only one class is in-distribution."""
    overrides = TINY_BACKBONE if tiny_model else {}

    def fit_guard(images: np.ndarray, labels: np.ndarray, **options: Any) -> demur.Guard:
        samples = list(zip(images[:train_count], map(str, labels[:train_count]), strict=True))
        return demur.fit(samples, **options | overrides)

    images = _load_split(data, "pneumoniamnist", "val")[0][:test_count]
    for name, backbone in {"default backbone": None, "ResNet-18": "resnet18.a1_in1k"}.items():
        guard = fit_guard(*_load_split(data, "pneumoniamnist", "train"), backbone=backbone)
        id_rate, ood_rate = (
            (guard.score(list(batch))["decision"] == "defer").mean() for batch in (images, 255 - images)
        )
        print(f"Inverted chest X-rays, {name}: {ood_rate:.1%} deferred, and {id_rate:.1%} of the originals", flush=True)

    for title, dataset, id_class in (
        ("Pneumonia against normal X-rays", "pneumoniamnist", 0),
        ("Malignant against other breast ultrasound", "breastmnist", 1),
    ):
        images, labels = _load_split(data, dataset, "train")
        guard = fit_guard(images[labels == id_class], labels[labels == id_class])
        images, labels = (array[:test_count] for array in _load_split(data, dataset, "test"))
        scores = guard.score(list(images))["score"]
        auroc = demur.metrics.auroc(scores[labels == id_class], scores[labels != id_class])
        print(f"{title}: AUROC {100 * auroc:.1f}", flush=True)


def _load_split(data: Path, dataset: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a split's (N, H, W) uint8 images and (N,) labels."""
    with np.load(data / "medmnist" / f"{dataset}.npz") as archive:
        return archive[f"{split}_images"], archive[f"{split}_labels"].ravel()
