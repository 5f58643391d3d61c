"""Stratified, patient-level splits into fitting, tuning and calibration sets, and folds for cross-fitting."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from demur.data.cleaning import CleaningResult
from demur.data.patients import count_patients
from demur.errors import DemurError, format_command, format_option
from demur.utils.console import logger

_TUNING_FRACTION, _CALIBRATION_FRACTION, _TUNING_FRACTION_OF_VAL = 0.1, 0.2, 1 / 3
_MIN_TUNING_IMAGES = 10
_MIN_CROSS_FIT_PATIENTS = 5
# Small datasets get more folds: holding images out costs them more, and each further fit is cheap.
_FOLD_COUNT, _MAX_FOLD_COUNT, _SMALL_DATASET_SIZE = 5, 10, 1000
_DOUBLE_FOLD_COUNT = 3
# With fewer patients, double folds measure which patients were held out rather than the learning curve.
_MIN_LEARNING_CURVE_PATIENTS = 15
_NO_INDICES = np.zeros(0, np.int64)


class SplitMode(Enum):
    """The relation of the model to the training images, which determines how they can be split."""

    CROSS_FIT = auto()
    """The model has not seen them. Every fit is closed-form, so it can be repeated without any patient."""
    HOLD_OUT = auto()
    """The model has not seen them, but the primary detector must be calibrated on a held-out set."""
    ALREADY_TRAINED = auto()
    TO_BE_TRAINED = auto()


class Fold(NamedTuple):
    """The indices of the frames to fit on, and of those that this fit scores out-of-fold."""

    fit: np.ndarray
    held_out: np.ndarray


@dataclass(frozen=True)
class Splits:
    """Frame indices of the fitting, tuning and calibration sets, in shuffled order.

    If `tune` or `calibrate` is empty, out-of-fold scores on `fit` replace it; each fold holds out one of `partitions`.
    """

    fit: np.ndarray
    tune: np.ndarray = field(default_factory=_NO_INDICES.copy)
    calibrate: np.ndarray = field(default_factory=_NO_INDICES.copy)
    partitions: tuple[np.ndarray, ...] = ()
    partition_patient_count: int = 0

    @property
    def all_indices(self) -> np.ndarray:
        return np.concatenate([self.fit, self.tune, self.calibrate])

    def get_folds(self) -> list[Fold]:
        """Return the folds whose held-out frames are used for tuning."""
        if len(self.tune):
            return [Fold(self.fit, self.tune)]
        return [Fold(_remove_indices(self.fit, partition), partition) for partition in self.partitions]

    def get_double_folds(self) -> list[Fold]:
        """Return a few folds that hold out two partitions each, for the learning curve of cross-fitted calibration."""
        if len(self.calibrate) or self.partition_patient_count < _MIN_LEARNING_CURVE_PATIENTS:
            return []
        pairs = zip(self.partitions[0::2], self.partitions[1::2], strict=False)
        held_out_sets = [self.fit[np.isin(self.fit, np.r_[pair])] for pair in pairs]
        return [Fold(_remove_indices(self.fit, held_out), held_out) for held_out in held_out_sets[:_DOUBLE_FOLD_COUNT]]

    def exclude(self, indices: np.ndarray) -> "Splits":
        """Return the splits without `indices`. The tuning set is unchanged if it would become empty."""
        fit, tune, calibrate = (_remove_indices(subset, indices) for subset in (self.fit, self.tune, self.calibrate))
        partitions = tuple(filter(len, (_remove_indices(partition, indices) for partition in self.partitions)))
        return replace(self, fit=fit, tune=tune if len(tune) else self.tune, calibrate=calibrate, partitions=partitions)

    def __str__(self) -> str:
        held_out = {"tune": len(self.tune), "calibrate": len(self.calibrate)}
        text = f"{len(self.fit)} images to fit" + "".join(
            f", {size} to {use}" for use, size in held_out.items() if size
        )
        return text + (f", cross-fitted in {len(self.partitions)} folds" if self.partitions else "")


def _remove_indices(indices: np.ndarray, removed: np.ndarray) -> np.ndarray:
    return indices[~np.isin(indices, removed)]


def split_by_patient(
    cleaned: CleaningResult,
    labels: np.ndarray,
    is_val: np.ndarray,
    min_patients: int,
    mode: SplitMode,
    is_val_explicit: bool = False,
) -> Splits:
    """Return splits with at least `min_patients` calibration patients, from the validation split if it has enough.

    `is_val_explicit` means that the user passed the validation images for calibration, so they are never trained on.
    """
    splitter, patients, indices = _PatientSplitter(cleaned, labels), cleaned.patients, cleaned.shuffled_indices
    train, val = indices[~is_val[indices]], indices[is_val[indices]]
    is_leaked = np.isin(patients[val], patients[train])
    val = val[~is_leaked]
    if (val_patient_count := count_patients(patients[val])) >= min_patients:
        if is_leaked.any():
            logger.warning("Excluded %d calibration images that share a patient with training images", is_leaked.sum())
        return _split_with_validation(splitter, train, val, min_patients, mode)
    if is_val_explicit or mode is SplitMode.ALREADY_TRAINED:
        unseen = "the model was not trained on" if mode is SplitMode.ALREADY_TRAINED else "are not in the training set"
        raise make_too_few_patients_error(min_patients, val_patient_count, len(val), f"to calibrate on that {unseen}")
    if is_val.any():
        logger.info(
            "Merged the val split into training: its %d patients are too few to calibrate on", val_patient_count
        )
    patient_count = count_patients(patients[indices])
    if mode is SplitMode.CROSS_FIT:
        if patient_count < (min_patients := max(min_patients, _MIN_CROSS_FIT_PATIENTS)):
            raise make_too_few_patients_error(min_patients, patient_count, len(indices), "in total")
        return Splits(indices, partitions=splitter.partition(indices), partition_patient_count=patient_count)
    calibrate, remaining = splitter.sample_patients(indices, _CALIBRATION_FRACTION, min_patients)
    if patient_count < 2 * min_patients or count_patients(patients[calibrate]) < min_patients:
        is_training = mode is SplitMode.TO_BE_TRAINED
        task, other = ("to train a network", format_command("fit")) if is_training else ("for this detector", "fusion")
        purpose = f"{task}, {min_patients} of them set aside to calibrate ({other} needs only those)"
        raise make_too_few_patients_error(2 * min_patients, patient_count, len(indices), purpose)
    return splitter.split_off_tuning(remaining, _TUNING_FRACTION / (1 - _CALIBRATION_FRACTION), calibrate)


def make_patient_folds(cleaned: CleaningResult, labels: np.ndarray, max_folds: int = _MAX_FOLD_COUNT) -> list[Fold]:
    """Return stratified folds of whole patients, which hold out every usable frame once."""
    indices = cleaned.shuffled_indices
    return Splits(indices, partitions=_PatientSplitter(cleaned, labels).partition(indices, max_folds)).get_folds()


def _split_with_validation(
    splitter: "_PatientSplitter", train: np.ndarray, val: np.ndarray, min_patients: int, mode: SplitMode
) -> Splits:
    if mode is SplitMode.TO_BE_TRAINED:
        return splitter.split_off_tuning(train, _TUNING_FRACTION, val)
    can_cross_fit = count_patients(splitter.patients[train]) > 1
    # A model's scores on its own training images are optimistic, so score scales are tuned on other images.
    if mode is SplitMode.ALREADY_TRAINED or not can_cross_fit:
        tune, calibrate = splitter.sample_patients(val, _TUNING_FRACTION_OF_VAL, 0, keep_every_class=False)
        if count_patients(splitter.patients[calibrate]) >= min_patients and len(tune) >= _MIN_TUNING_IMAGES:
            return Splits(train, tune, calibrate)
    if not can_cross_fit:
        raise DemurError(
            f"the training images are all of one patient, so no tuning set exists{_format_grouping_hint()}"
        )
    return Splits(train, calibrate=val, partitions=splitter.partition(train))


def _format_grouping_hint() -> str:
    return f"; if the patient ids are placeholders, pass {format_option('group_column', 'none')}"


def make_too_few_patients_error(min_patients: int, patient_count: int, image_count: int, purpose: str) -> DemurError:
    """Return the error for too few patients for the false-alarm rate, with the lowest feasible rate if it is known."""
    has_feasible_rate = purpose == "in total" and patient_count >= _MIN_CROSS_FIT_PATIENTS
    return DemurError(
        f"this false-alarm rate needs at least {min_patients} independent patients or images {purpose}; "
        f"found {patient_count}"
        + (f", with {image_count} images between them" if image_count > patient_count else "")
        + f". Add patients, or raise {format_option('false_alarm')}"
        + (f" to {np.ceil(100 / (patient_count + 1)) / 100:g} or more" if has_feasible_rate else "")
        + (_format_grouping_hint() if 2 * patient_count < image_count else "")
    )


class _PatientSplitter:
    """Assigns whole patients to subsets in a random order, stratified by each patient's majority class."""

    def __init__(self, cleaned: CleaningResult, labels: np.ndarray) -> None:
        self.patients, self.labels = cleaned.patients, labels
        # The key hashes all of a patient's positions, so that patients with many images are not sampled first.
        self.sort_keys: dict[int, bytes] = defaultdict(bytes)
        for position, patient in enumerate(self.patients[cleaned.shuffled_indices].tolist()):
            self.sort_keys[patient] = hashlib.sha256(self.sort_keys[patient] + position.to_bytes(8)).digest()

    def _count_classes(self, indices: np.ndarray) -> dict[int, Counter[int]]:
        """Return each patient's frame count per class, with the patients in sampling order."""
        class_counts: dict[int, Counter[int]] = defaultdict(Counter)
        for patient, label in zip(self.patients[indices].tolist(), self.labels[indices].tolist(), strict=True):
            class_counts[patient][label] += 1
        return {patient: class_counts[patient] for patient in sorted(class_counts, key=self.sort_keys.__getitem__)}

    def partition(self, indices: np.ndarray, max_folds: int = _MAX_FOLD_COUNT) -> tuple[np.ndarray, ...]:
        """Return the indices of each partition, to which the patients of each class are assigned round-robin."""
        class_counts = self._count_classes(indices)
        by_class = sorted(class_counts, key=lambda patient: _get_majority_class(class_counts[patient]))
        is_small = len(indices) <= _SMALL_DATASET_SIZE or len(by_class) <= 2 * _MAX_FOLD_COUNT
        count = min(len(by_class), max_folds, _MAX_FOLD_COUNT if is_small else _FOLD_COUNT)
        return tuple(indices[np.isin(self.patients[indices], by_class[fold::count])] for fold in range(count))

    def split_off_tuning(self, indices: np.ndarray, fraction: float, calibrate: np.ndarray) -> Splits:
        tune, fit = self.sample_patients(indices, fraction, 1)
        if not len(tune):
            raise DemurError("no patient can be held out for tuning: each is the only patient of some class")
        return Splits(fit, tune, calibrate)

    def sample_patients(
        self, indices: np.ndarray, fraction: float, min_patients: int, keep_every_class: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of at least `min_patients` patients who make up `fraction` of each class, and the rest.

        With `keep_every_class`, the rest has at least one frame of every class.
        """
        totals, sampled = Counter(self.labels[indices].tolist()), Counter[int]()
        selected: set[int] = set()
        class_counts = self._count_classes(indices)
        for is_second_pass in (False, True):
            for patient, counts in class_counts.items():
                majority = _get_majority_class(counts)
                is_within_quota = sampled[majority] + counts[majority] / 2 <= fraction * totals[majority]
                is_needed = len(selected) < min_patients if is_second_pass else is_within_quota
                exhausts_class = any(sampled[label] + count >= totals[label] for label, count in counts.items())
                if is_needed and patient not in selected and not (keep_every_class and exhausts_class):
                    selected.add(patient)
                    sampled += counts
        is_selected = np.isin(self.patients[indices], list(selected))
        return indices[is_selected], indices[~is_selected]


def _get_majority_class(counts: Counter[int]) -> int:
    return max(sorted(counts), key=counts.__getitem__)
