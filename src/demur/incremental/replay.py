"""A guard's memory as a dataset that can be refitted on, and embedded by models that did not see it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from demur.data.cleaning import CleaningResult
from demur.data.decoding import iter_batches
from demur.data.patients import count_patients
from demur.data.splits import Splits, make_patient_folds
from demur.detectors.base import FeatureBatch
from demur.detectors.fitting import compute_discriminant_statistics
from demur.errors import DemurError, format_command
from demur.models.classifier import Classifier
from demur.models.extractor import ExtractorSession
from demur.models.heads import ShrinkageLDA
from demur.serialization.memory import FeatureSample, Memory
from demur.stats.accumulators import Moments
from demur.utils import distributed

_BATCH_SIZE = 512


def check_memory(memory: Memory | None, command: str) -> None:
    """Raise DemurError if the guard has no memory, which `command` needs."""
    if memory is None:
        raise DemurError(
            f"{format_command(command)} needs the guard's memory, and this guard has none. It is the file "
            f"GUARD.memory, which {format_command('fit')} and {format_command('train')} write beside the guard: put "
            "it there, under the guard's name. If it is lost, or the guard is from demur 0.1.0, fit it again"
        )


class InMemoryFeatures:
    """A `FeatureSource` in row order. It has no model to run, so it provides only pooled features."""

    def __init__(self, pooled_features: Tensor, labels: Tensor) -> None:
        self.pooled_features, self.labels = pooled_features, labels
        self.session, self.device, self.order = ExtractorSession(), torch.device("cpu"), np.arange(len(labels))

    def iter_batches(self, indices: np.ndarray, names: Collection[str]) -> Iterator[FeatureBatch]:
        batches = list(iter_batches(indices.tolist(), _BATCH_SIZE))
        for batch in batches[distributed.get_rank() :: distributed.get_world_size()]:
            yield FeatureBatch(
                {"pooled_features": self.pooled_features[batch]}, self.labels[batch], torch.tensor(batch)
            )


class FoldEmbeddings(NamedTuple):
    """An LDA, the calibration table's `rows` that it was not fitted on, and their unit-norm embeddings under it."""

    lda: ShrinkageLDA
    rows: np.ndarray
    embeddings: Tensor


@dataclass(frozen=True, eq=False)
class ReplayDataset:
    """The memory's samples, concatenated: fitting, tuning, calibration, reviewed. Reviewed images are in every fit."""

    memory: Memory
    classifier: Classifier

    @property
    def _samples(self) -> list[FeatureSample]:
        return [self.memory.fitting, self.memory.tuning, self.memory.calibration, self.memory.reviewed]

    @cached_property
    def features(self) -> InMemoryFeatures:
        combined = FeatureSample.concatenate(self._samples)
        return InMemoryFeatures(combined.pooled_features, combined.fitted_labels)

    @cached_property
    def splits(self) -> Splits:
        boundaries = np.cumsum([sample.size for sample in self._samples[:-1]])
        fit, tune, calibrate, reviewed = np.split(self.features.order, boundaries)
        patients, labels = self.memory.fitting.patients.numpy(), self.memory.fitting.labels.numpy()
        folds = [] if len(tune) else make_patient_folds(CleaningResult(fit, patients, {}), labels)
        partitions = tuple(fold.held_out for fold in folds)
        return Splits(np.r_[fit, reviewed], tune, calibrate, partitions, count_patients(patients))

    @property
    def calibration_indices(self) -> np.ndarray:
        """The indices of the images in the calibration table's first rows, in row order."""
        return self.splits.calibrate if len(self.splits.calibrate) else np.arange(self.memory.fitting.size)

    @cached_property
    def evicted_moments(self) -> Moments:
        return self.memory.compute_evicted_moments(len(self.classifier.classes))

    @cached_property
    def lda(self) -> ShrinkageLDA:
        """The guard's LDA, or one fitted on the memory if the guard has none."""
        return self.classifier.heads.lda or self._fit_lda(self.splits.fit)

    @cached_property
    def fold_embeddings(self) -> list[FoldEmbeddings]:
        """Out-of-fold embeddings that together cover each of the `calibration_indices` once."""
        if len(self.splits.calibrate):
            return self.embed_folds([(self.lda, self.splits.calibrate)])
        return self.embed_folds([(self._fit_lda(fold.fit), fold.held_out) for fold in self.splits.get_folds()])

    @torch.no_grad()
    def embed_folds(self, folds: list[tuple[ShrinkageLDA, np.ndarray]]) -> list[FoldEmbeddings]:
        """Return the embeddings of each (LDA, held-out indices) pair."""
        offset, pooled_features = self.calibration_indices[0], self.features.pooled_features
        return [
            FoldEmbeddings(lda, held_out - offset, lda.compute_embeddings(pooled_features[held_out]))
            for lda, held_out in folds
        ]

    def _fit_lda(self, indices: np.ndarray) -> ShrinkageLDA:
        model_spec = self.classifier.model_spec
        statistics = compute_discriminant_statistics(model_spec, self.features, indices, self.evicted_moments)
        return ShrinkageLDA().fit(statistics)
