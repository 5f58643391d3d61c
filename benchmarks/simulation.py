"""Simulated patients with correlated images, for checking demur's splits and decision policy without a model."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from scipy.stats import norm

from demur.data.classes import Classes
from demur.data.cleaning import CleaningResult
from demur.data.splits import SplitMode, Splits, split_by_patient
from demur.decision.calibration_table import CalibrationTable
from demur.decision.conformal import count_required_patients
from demur.decision.criteria import PolicySettings
from demur.decision.policy import Policy

CLASSES = Classes(("a", "b", "c"))


def split_patients(
    patients: ArrayLike,
    labels: np.ndarray | None = None,
    is_val: np.ndarray | None = None,
    min_patients: int = 19,
    model: SplitMode = SplitMode.CROSS_FIT,
    seed: int = 0,
    **options: Any,
) -> Splits:
    """Return `split_by_patient`'s splits for images with the (N,) patient indices, by default all of one class."""
    patients = np.asarray(patients)
    cleaned = CleaningResult(np.random.default_rng(seed).permutation(len(patients)), patients, {})
    labels = np.zeros(len(patients), int) if labels is None else labels
    is_val = np.zeros(len(patients), bool) if is_val is None else is_val
    return split_by_patient(cleaned, labels, is_val, min_patients, model, **options)


def _compute_threshold(
    scores: np.ndarray, patients: np.ndarray, false_alarm: float, mode: SplitMode, seed: int
) -> float:
    splits = split_patients(patients, min_patients=count_required_patients(false_alarm), model=mode, seed=seed)
    rows = splits.calibrate if len(splits.calibrate) else np.concatenate(splits.partitions)
    image_ids = np.arange(len(rows))
    table = CalibrationTable(scores[rows, None].astype(np.float32), image_ids, image_ids, patients[rows])
    return Policy(table, Classes(("a",)), PolicySettings(false_alarm)).threshold


def simulate_false_alarm_rate(
    patient_count: int, is_unequal: bool, correlation: float, model: SplitMode, repeats: int, false_alarm: float = 0.05
) -> float:
    """Return the mean false-alarm rate over `repeats` simulated calibrations.

    A patient has 40 images or, with `is_unequal`, from 1 to over 100. Scores are standard normal, so the true rate of
    each threshold is known exactly.
    """
    rng, rates = np.random.default_rng(0), []
    for seed in range(repeats):
        image_counts = 1 + rng.lognormal(2.3, 1.2, patient_count).astype(int) if is_unequal else 40
        patients = np.repeat(np.arange(patient_count), image_counts)
        patient_effects, noise = rng.normal(size=patient_count)[patients], rng.normal(size=len(patients))
        scores = correlation**0.5 * patient_effects + (1 - correlation) ** 0.5 * noise
        rates.append(norm.sf(_compute_threshold(scores, patients, false_alarm, model, seed)))
    return float(np.mean(rates))


def simulate_calibration_table(
    patient_count: int, images_per_patient: int | np.ndarray, rng: np.random.Generator, separation: float = 2.2
) -> CalibrationTable:
    """Return a calibration table of `CLASSES` with a within-patient correlation of 0.8.

    The OOD scores of class c have the highest mean and variance. A larger `separation` gives fewer misclassifications.
    """
    patients = np.repeat(np.arange(patient_count), images_per_patient)
    labels = rng.choice(3, patient_count, p=[0.5, 0.3, 0.2])[patients]
    patient_effects = rng.normal(size=(patient_count, 4))[patients]
    noise = 0.8**0.5 * patient_effects + 0.2**0.5 * rng.normal(size=(len(patients), 4))
    probabilities = softmax(separation * (separation * np.eye(3)[labels] + noise[:, :3]), 1).astype(np.float32)
    scores = (noise[:, 3] * np.array([1, 1, 2])[labels] + np.array([0, 0.5, 1.5])[labels]).astype(np.float32)
    image_ids = np.arange(len(patients))
    return CalibrationTable(scores[:, None], image_ids, image_ids, patients, probabilities, labels)
