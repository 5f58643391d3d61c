"""Checks of a guard that is fitted on DATA/skin/train.csv: saliency maps and drift tests."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from PIL import Image, ImageDraw

import demur
from benchmarks.common import DataDirectory
from demur.evaluation.drift import compute_drift_p_value, estimate_ood_fraction
from demur.guard import get_predictor

GuardPath = Annotated[Path, typer.Argument(metavar="GUARD", help="A guard fitted on DATA/skin/train.csv.")]


def list_id_images(guard: demur.Guard, data: Path, step: int = 4) -> list[Path]:
    """Return every `step`-th skin test image of the guard's classes."""
    table = pd.read_csv(data / "skin" / "test.csv")
    names = table["image_id"][table["dx"].isin(guard.classes)]
    return [data / "skin" / "images" / f"{name}.jpg" for name in names[::step]]


def _paste_artifact(path: Path, artifact: str, rng: np.random.Generator) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return the image with a "box" or "ruler" at a random position, and that artifact's (left, top, right, bottom)."""
    image, is_ruler = Image.open(path).convert("RGB"), artifact == "ruler"
    width, height = rng.permutation([rng.integers(90, 150), 22]) if is_ruler else rng.integers(28, 64, 2)
    left, top = rng.integers(image.width - width), rng.integers(image.height - height)
    bounds, canvas = (left, top, left + width, top + height), ImageDraw.Draw(image)
    canvas.rectangle(bounds, (235, 235, 230) if is_ruler else tuple(rng.integers(256, size=3) * rng.integers(2)))
    for index, offset in enumerate(range(3, max(width, height), 5) if is_ruler else ()):
        tick_length = 8 if index % 5 else 15
        if width > height:
            canvas.line((left + offset, top, left + offset, top + tick_length), "black")
        else:
            canvas.line((left, top + offset, left + tick_length, top + offset), "black")
    return np.array(image), bounds


def run_saliency(guard_path: GuardPath, data: DataDirectory) -> None:
    """Count how often the saliency map peaks inside a pasted box or ruler (the pointing game)."""
    guard, rng = demur.load(guard_path), np.random.default_rng(0)
    backend, paths = get_predictor(guard).create_job().backend, list_id_images(guard, data)
    for artifact in ("box", "ruler"):
        hit_count = 0
        for path in paths:
            pixels, (left, top, right, bottom) = _paste_artifact(path, artifact, rng)
            y, x = divmod(backend.compute_saliency(pixels[None]).argmax(), pixels.shape[1])
            hit_count += left <= x <= right and top <= y <= bottom
        print(f"The saliency map peaks inside the {artifact}: {hit_count} of {len(paths)}")


def run_drift(guard_path: GuardPath, data: DataDirectory, repeats: int = 2000, batch_size: int = 300) -> None:
    """Measure the drift test's type I error, and its power when a tenth of a batch is phone photographs.

    Each repeat splits the calibration and test scores anew into a reference set and a batch.
    """
    guard, rng = demur.load(guard_path), np.random.default_rng(0)
    calibration_scores = get_predictor(guard).create_job().policy.id_scores
    id_scores = np.r_[calibration_scores, guard.score(list_id_images(guard, data, step=1))["score"]]
    ood_scores = guard.score(data / "other" / "skin_phone")["score"]
    reference_size, ood_count, results = len(calibration_scores), batch_size // 10, []
    for _ in range(repeats):
        reference, batch = np.split(rng.permutation(id_scores)[: reference_size + batch_size], [reference_size])
        mixed = np.r_[batch[: batch_size - ood_count], rng.choice(ood_scores, ood_count, replace=False)]
        detections = [compute_drift_p_value(reference, scores) <= 0.05 for scores in (batch, mixed)]
        results.append([*detections, estimate_ood_fraction(reference, mixed)])
    false_positive_rate, power, ood_fraction = np.mean(results, 0)
    print(f"Drift is reported for {false_positive_rate:.1%} of ID batches")
    print(f"With a tenth from a phone: {power:.1%}, and an estimated OOD fraction of {ood_fraction:.1%}")
