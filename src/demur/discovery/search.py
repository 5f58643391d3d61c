"""Joint scores and conformal p-values for a batch, and the clustered discoveries that they give.

An image's score rises with its similarity to other patients' high-scoring images. Calibration images join the batch a
few at a time and are scored by the same rule, so that they stay exchangeable with its in-distribution (ID) images, as
in AdaDetect (Marandon et al., 2022). docs/methods.md gives the formulas.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from demur.data.classes import NO_SINGLE_CLASS
from demur.data.decoding import DiskArray, iter_batches
from demur.data.patients import group_by_patient
from demur.data.sources import DataSource
from demur.decision.calibration_table import CalibrationTable
from demur.decision.conformal import ConformalPValues
from demur.decision.records import PRIMARY_DETECTOR, Decision, FramePrediction, ScoredFrame, mask_pixel_outliers
from demur.errors import DemurError
from demur.fitting.user_model.checks import compute_confusion_matrix
from demur.incremental.replay import ReplayDataset
from demur.inference.job import ScoringJob, track_frames
from demur.io.records import Frame
from demur.stats.clustering import cluster_unit_vectors

BLOCK_SIZE = 2000  # images that are scored jointly; discoveries are selected and clustered across all blocks
NO_GROUP = 0
_PROPAGATION_STEPS, _PROPAGATION_WEIGHT = 3, 0.3
_SIGMOID_MIDPOINT, _SIGMOID_SLOPE = 1.5, 3.0  # of an image's weight, as a function of its robust z-score
_SQUARED_SIMILARITY_WEIGHT = 0.25  # one close match is stronger evidence than several loose ones
_DUPLICATE_COSINE = 0.9  # duplicates must not raise each other's scores
_MAX_Z_SCORE = 50.0
_CHUNK_FRACTION, _MIN_CHUNK_SIZE = 0.25, 25  # calibration images per round: too few to dilute the batch
_STD_PER_MAD = 1.48
_MIN_LABEL_SHIFT_WEIGHT = 1e-3


class JointScores(NamedTuple):
    """The (N,) joint scores and p-values of a batch, and the smallest p-value that was attainable."""

    scores: np.ndarray
    p_values: np.ndarray
    min_p_value: float


@dataclass(frozen=True)
class DiscoveryResult:
    """One entry per frame. `decisions` are those of `Guard.score`; `group_ids` count from 1, largest cluster first.

    `min_discovery_count` is the fewest discoveries that can be significant, given the number of calibration patients.
    """

    decisions: list[Decision]
    scores: np.ndarray
    p_values: np.ndarray
    group_ids: np.ndarray
    patient_ids: np.ndarray
    false_discovery: float
    min_discovery_count: int

    @property
    def is_found(self) -> np.ndarray:
        return self.group_ids != NO_GROUP

    @property
    def is_deferred(self) -> np.ndarray:
        return np.array([decision.outcome == "defer" for decision in self.decisions])

    @property
    def scored_count(self) -> int:
        return int(np.isfinite(self.p_values).sum())


def search_batch(
    job: ScoringJob,
    replay: ReplayDataset,
    source: DataSource,
    false_discovery: float,
    on_frame: Callable[[Frame], None] | None,
) -> DiscoveryResult:
    """Score `source` block by block. `job` must return pooled features; `on_frame` gets each decoded frame in order."""

    def iter_scored_frames() -> Iterator[ScoredFrame]:
        for batch in job.iter_batches(enumerate(source.items)):
            if on_frame:
                for frame in batch:
                    on_frame(frame)
            yield from job.score_batch(batch)

    decisions: list[Decision] = []
    joint_scores: dict[int, tuple[float, float]] = {}  # frame index -> score, p-value
    # Only a frame with p <= false_discovery can be a discovery, so only those frames' features are stored.
    candidate_features, candidate_rows, min_p_value = DiskArray(), {}, 1.0
    for block in iter_batches(track_frames(iter_scored_frames(), source.item_count, "Scoring"), BLOCK_SIZE):
        predictions = {index: frame.prediction for index, frame in enumerate(block, len(decisions)) if frame.prediction}
        if predictions:
            patient_ids = group_by_patient([frame.origin.group_keys for frame in block if frame.prediction])
            joint = score_jointly(replay, job.policy.table, list(predictions.values()), patient_ids)
            min_p_value = min(min_p_value, joint.min_p_value)
            for index, score, p_value in zip(predictions, joint.scores, joint.p_values, strict=True):
                joint_scores[index] = score, p_value
                if p_value <= false_discovery:
                    candidate_rows[index] = len(candidate_features)
                    candidate_features.append(predictions[index].pooled_features)
        decisions += job.decide(map(_drop_features, block))
    if not joint_scores:
        raise DemurError(f"none of the images could be scored; {decisions[0].origin.path}: {decisions[0].reason}")

    scored_indices = np.array(list(joint_scores))
    scores, p_values = np.full((2, len(decisions)), np.nan)
    scores[scored_indices], p_values[scored_indices] = zip(*joint_scores.values(), strict=True)
    is_discovery = select_discoveries(p_values[scored_indices], false_discovery)
    found_indices, group_ids = scored_indices[is_discovery], np.full(len(decisions), NO_GROUP)

    @torch.no_grad()
    def embed_discoveries(positions: np.ndarray) -> Tensor:
        features = candidate_features.read_rows(candidate_rows[index] for index in found_indices[positions].tolist())
        return replay.lda.compute_embeddings(torch.from_numpy(features))

    if len(found_indices):
        group_ids[found_indices] = 1 + cluster_unit_vectors(len(found_indices), embed_discoveries).numpy()
    patient_ids = group_by_patient([decision.origin.group_keys for decision in decisions])
    min_count = math.ceil(min_p_value * len(scored_indices) / false_discovery)
    return DiscoveryResult(decisions, scores, p_values, group_ids, patient_ids, false_discovery, min_count)


def _drop_features(frame: ScoredFrame) -> ScoredFrame:
    return replace(frame, prediction=frame.prediction and replace(frame.prediction, pooled_features=None))


def select_discoveries(p_values: np.ndarray, false_discovery: float) -> np.ndarray:
    """Return the mask of hypotheses that the Benjamini-Hochberg procedure rejects at the rate `false_discovery`."""
    from scipy.stats import false_discovery_control

    return false_discovery_control(p_values) <= false_discovery


@torch.no_grad()
def score_jointly(
    replay: ReplayDataset, table: CalibrationTable, predictions: Sequence[FramePrediction], patient_ids: np.ndarray
) -> JointScores:
    """Return each prediction's mean joint score over all rounds, and its p-value. Pooled features are required."""
    assert table.labels is not None and table.probabilities is not None
    stored_rows, batch_size = slice(len(replay.calibration_indices)), len(predictions)
    id_scores, id_patient_ids = table.scores[stored_rows, PRIMARY_DETECTOR], table.patient[stored_rows]
    batch_scores = np.array([prediction.get_effective_score() for prediction in predictions])
    id_z_scores, batch_z_scores = (
        torch.from_numpy((scores - id_scores.mean()) / (id_scores.std() + 1e-12)).float()
        for scores in (id_scores, batch_scores)
    )
    features = torch.from_numpy(np.stack([prediction.pooled_features for prediction in predictions]))
    id_joint_scores, round_scores = torch.empty_like(id_z_scores), []
    for fold in replay.fold_embeddings:
        embeddings = torch.cat([fold.lda.compute_embeddings(features), fold.embeddings])
        z_scores = torch.cat([batch_z_scores, id_z_scores[fold.rows]]).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        fold_patient_ids = torch.from_numpy(id_patient_ids)[fold.rows]
        all_patient_ids = torch.cat([-1 - torch.from_numpy(patient_ids), fold_patient_ids])
        affinity = _compute_affinity(embeddings, all_patient_ids, batch_size)
        for chunk in _split_by_patient(fold_patient_ids.numpy(), max(_MIN_CHUNK_SIZE, _CHUNK_FRACTION * batch_size)):
            indices = torch.from_numpy(np.r_[:batch_size, batch_size + chunk])
            propagated = _propagate_scores(z_scores[indices], affinity[indices][:, indices])
            round_scores.append(propagated[:batch_size])
            id_joint_scores[fold.rows[chunk]] = propagated[batch_size:]
    joint_scores = torch.stack(round_scores).mean(0).numpy()
    id_classes = table.probabilities[stored_rows].argmax(1)
    batch_classes = np.array([prediction.predicted_class for prediction in predictions])
    weights = estimate_label_shift_weights(table.labels[stored_rows], id_classes, batch_classes)
    conformal = ConformalPValues.from_scores(id_joint_scores.numpy(), id_patient_ids, weights)
    is_pixel_outlier = [prediction.is_pixel_outlier for prediction in predictions]
    p_values = conformal.compute_p_values(mask_pixel_outliers(joint_scores, is_pixel_outlier))
    return JointScores(joint_scores, p_values, float(conformal.step_p_values[-1]))


def estimate_label_shift_weights(labels: np.ndarray, predicted: np.ndarray, batch_predicted: np.ndarray) -> np.ndarray:
    """Return (N,) weights that give the calibration images the batch's class proportions (Lipton et al., 2018).

    The proportions solve the confusion matrix of `labels` and `predicted` for the classes `batch_predicted`. Without
    the weights, a batch of one difficult class would yield discoveries.
    """
    from scipy.optimize import nnls

    labels = np.where(labels == NO_SINGLE_CLASS, predicted, labels)
    class_count = 1 + max(labels.max(), predicted.max(), batch_predicted.max())
    confusion = compute_confusion_matrix(labels, predicted, class_count).T
    batch_proportions = np.bincount(batch_predicted, minlength=class_count) / len(batch_predicted)
    return nnls(confusion / len(labels), batch_proportions)[0][labels].clip(min=_MIN_LABEL_SHIFT_WEIGHT)


def _compute_affinity(embeddings: Tensor, patient_ids: Tensor, batch_size: int) -> Tensor:
    """Return (N, N) cosines over their RMS among the ID rows, which follow the batch's. It is 0 within a patient."""
    cosines = embeddings @ embeddings.T
    is_independent = (patient_ids[:, None] != patient_ids) & (cosines < _DUPLICATE_COSINE)
    id_cosines = cosines[batch_size:, batch_size:][is_independent[batch_size:, batch_size:]]
    if len(id_cosines) < 2:  # the fold has a single patient
        id_cosines = cosines[batch_size:, batch_size:].flatten()
    similarity = cosines * is_independent / id_cosines.square().mean().sqrt().clamp(min=1e-3)
    return similarity + _SQUARED_SIMILARITY_WEIGHT * similarity.relu().square()


def _split_by_patient(patient_ids: np.ndarray, chunk_size: float) -> list[np.ndarray]:
    """Return index arrays of about `chunk_size` images each, keeping each patient in one chunk."""
    dense_ids = np.unique(patient_ids, return_inverse=True)[1]
    chunk_count = int(np.clip(len(patient_ids) // chunk_size, 1, dense_ids.max() + 1))
    return [np.flatnonzero(dense_ids % chunk_count == chunk) for chunk in range(chunk_count)]


def _propagate_scores(scores: Tensor, affinity: Tensor) -> Tensor:
    """Return (N,) scores raised by affinity to high-scoring images. The rule is symmetric in batch and ID images."""
    propagated = scores
    for _ in range(_PROPAGATION_STEPS):
        centered = propagated - propagated.median()
        robust_z_scores = centered / (_STD_PER_MAD * centered.abs().median() + 1e-6)
        weights = torch.sigmoid(_SIGMOID_SLOPE * (robust_z_scores - _SIGMOID_MIDPOINT))
        propagated = scores + _PROPAGATION_WEIGHT * affinity @ weights / weights.norm()
    return propagated
