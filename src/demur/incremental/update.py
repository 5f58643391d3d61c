"""From a guard, its memory and reviews to a new guard. The threshold is set on the memory's ID images alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from demur.calibration.score_shift import shift_scores
from demur.calibration.tables import score_held_out, select_calibration_models
from demur.data.classes import NO_SINGLE_CLASS
from demur.decision.calibration_table import CalibrationTable
from demur.decision.records import PRIMARY_DETECTOR
from demur.detectors.base import Detector
from demur.detectors.detector_set import DetectorSet
from demur.detectors.exemplars import Exemplars, ExemplarScorer
from demur.detectors.fitting import FitSpec, fit_detectors
from demur.errors import DemurError, format_option
from demur.incremental.changes import build_history
from demur.incremental.replay import FoldEmbeddings, ReplayDataset
from demur.incremental.reviews import Reviews, assign_reviews, update_memory
from demur.models.classifier import ClassifierHeads
from demur.serialization.guard_state import GuardState
from demur.serialization.memory import Memory
from demur.stats.clustering import cluster_unit_vectors, compute_unit_centroids
from demur.utils.console import logger


class RefitResult(NamedTuple):
    """New detectors, and the calibration sample's held-out outputs from those that changed."""

    detector_set: DetectorSet
    scores: dict[str, np.ndarray]  # (N,), by detector name
    probabilities: np.ndarray | None  # (N, classes), if the cosine classifier was refitted
    fold_embeddings: list[FoldEmbeddings]


class _ColumnUpdate(NamedTuple):
    """The old score column that a new one derives from, and the calibration sample's new (N,) scores, if any."""

    old_index: int
    new_scores: np.ndarray | None


@torch.no_grad()
def update_guard(old_state: GuardState, old_replay: ReplayDataset, reviews: Reviews) -> tuple[GuardState, Memory]:
    """Return the state and the memory of a guard that has learned from `reviews`."""
    old_predictions = reviews.predict(old_state)
    assignment = assign_reviews(reviews, old_state, old_predictions)
    memory, is_row_kept, needs_refit = update_memory(old_replay.memory, reviews, assignment, old_predictions, old_state)
    classifier = replace(old_state.classifier, classes=assignment.classes)
    if needs_refit:
        refit = _refit_detectors(old_state, ReplayDataset(memory, classifier))
        memory = _rescore_exemplars(memory, refit)
    else:
        heads = ClassifierHeads(old_replay.lda, classifier.heads.cosine_classifier, classifier.heads.logistic_head)
        refit = RefitResult(replace(old_state.detector_set, heads=heads), {}, None, old_replay.fold_embeddings)
    tables, exemplar_scorer = _update_calibration(old_state, memory, refit, is_row_kept)
    new_state = replace(
        old_state,
        classifier=replace(classifier, heads=refit.detector_set.heads),
        detectors=refit.detector_set.detectors,
        calibration=tables,
        exemplar_scorer=exemplar_scorer,
    )
    history = build_history(old_state, memory, assignment)
    return replace(new_state, history=history, stored_id=new_state.id), memory


def _select_refittable(state: GuardState) -> dict[str, Detector]:
    """Return the detectors that use only the pooled features, which are all that the memory holds.

    Around a user's model the others stay as they are. A new cosine classifier would make them stale, so they are
    dropped, and it is an error if the primary detector is among them.
    """
    model_spec = state.classifier.model_spec
    available_features = model_spec.derived_features | {"pooled_features"}
    refittable = {
        name: detector
        for name, detector in state.detectors.items()
        if available_features.issuperset(detector.required_features) and not detector.requires_gradients
    }
    if (dropped := [name for name in state.detectors if name not in refittable]) and model_spec.has_cosine_classifier:
        if list(state.detectors)[PRIMARY_DETECTOR] in dropped:
            raise DemurError(
                f"this guard's primary detector, {dropped[0]}, cannot be refitted without the images: it can learn "
                f"only from {format_option('unknown')}. Fit a new guard on the training and reviewed images together"
            )
        logger.warning("The new guard lacks %s, which cannot be refitted without the images", ", ".join(dropped))
    return refittable


def _refit_detectors(state: GuardState, replay: ReplayDataset) -> RefitResult:
    """Fit the heads and the refittable detectors on `replay`, as `fit` did on the images."""
    model_spec, splits = replay.classifier.model_spec, replay.splits
    detector_types = {name: type(detector) for name, detector in _select_refittable(state).items()}
    fit_spec = FitSpec(model_spec, detector_types, None, with_discriminant=True)
    fit_result = fit_detectors(fit_spec, replay.features, splits, evicted_moments=replay.evicted_moments)
    fold_models = select_calibration_models(fit_result, splits)
    held_out = score_held_out(replay.features, fold_models, fit_result.double_folds)
    unchanged = {} if model_spec.has_cosine_classifier else state.detectors
    return RefitResult(
        replace(fit_result.detector_set, detectors={**unchanged, **fit_result.detector_set.detectors}),
        dict(zip(detector_types, held_out.scores.T, strict=True)),
        held_out.probabilities if model_spec.has_cosine_classifier else None,
        replay.embed_folds([(detector_set.lda, indices) for detector_set, indices in fold_models]),
    )


def _rescore_exemplars(memory: Memory, refit: RefitResult) -> Memory:
    name, detector = list(refit.detector_set.detectors.items())[PRIMARY_DETECTOR]
    if not (memory.exemplars.size and name in refit.scores):
        return memory
    features = refit.detector_set.heads({"pooled_features": memory.exemplars.pooled_features})
    return replace(memory, exemplar_scores=detector(features))


def _update_calibration(
    old_state: GuardState, memory: Memory, refit: RefitResult, is_row_kept: np.ndarray
) -> tuple[dict[str, CalibrationTable], ExemplarScorer | None]:
    """Return the new table of each precision, and the exemplar scorer if the memory has exemplars."""
    old_names, exemplar_scorer = list(old_state.detectors), None
    columns = [_ColumnUpdate(old_names.index(name), refit.scores.get(name)) for name in refit.detector_set.detectors]
    # With an exemplar scorer, a table's last column holds the primary detector's scores before the adjustment.
    base_index = len(old_names) if old_state.exemplar_scorer else PRIMARY_DETECTOR
    columns[PRIMARY_DETECTOR] = _ColumnUpdate(base_index, columns[PRIMARY_DETECTOR].new_scores)
    tables = {key: table.drop_rows(np.flatnonzero(~is_row_kept)) for key, table in old_state.calibration.items()}
    reference, sample = next(iter(tables.values())), memory.calibration_sample
    if memory.exemplars.size:
        base_scores = _replace_scores(reference, reference, columns).scores[: sample.size, PRIMARY_DETECTOR]
        exemplar_scorer, adjusted_scores = _fit_exemplar_scorer(memory, refit, torch.from_numpy(base_scores))
        columns.append(columns[PRIMARY_DETECTOR])
        columns[PRIMARY_DETECTOR] = _ColumnUpdate(base_index, adjusted_scores)
    new_tables = {
        key: _replace_labels(_replace_scores(table, reference, columns), sample.labels.numpy(), refit.probabilities)
        for key, table in tables.items()
    }
    return new_tables, exemplar_scorer


def _replace_scores(
    table: CalibrationTable, reference: CalibrationTable, columns: Sequence[_ColumnUpdate]
) -> CalibrationTable:
    """Return `table` with new score columns. `reference` is the old table in the precision of the memory.

    The first rows, which the memory holds, shift as far as they did in `reference`; `shift_scores` estimates the rest.
    """
    scores = table.scores[:, [column.old_index for column in columns]]
    for index, (old_index, new_scores) in enumerate(columns):
        if new_scores is not None:
            rows = np.arange(len(new_scores))
            rescored = new_scores + (table.scores[rows, old_index] - reference.scores[rows, old_index])
            scores[:, [index]] = shift_scores(scores[:, [index]], rows, rescored[:, None], table.get_strata())
    return replace(table, scores=np.ascontiguousarray(scores))


def _replace_labels(table: CalibrationTable, labels: np.ndarray, probabilities: np.ndarray | None) -> CalibrationTable:
    """Return `table` with new first rows. With new `probabilities`, the other rows lose their labels, since they say
    nothing about the new classifier's accuracy. They keep their strata."""
    if len(labels) < len(table) and (strata := table.get_strata()) is not None:
        table = replace(table, strata=np.r_[labels, strata[len(labels) :]])
    assert table.labels is not None and table.probabilities is not None
    other_labels, other_probabilities = table.labels[len(labels) :], table.probabilities[len(labels) :]
    if probabilities is None:
        return replace(table, labels=np.r_[labels, other_labels])
    padded = np.pad(other_probabilities, ((0, 0), (0, probabilities.shape[1] - other_probabilities.shape[1])))
    no_labels = np.full_like(other_labels, NO_SINGLE_CLASS)
    return replace(table, labels=np.r_[labels, no_labels], probabilities=np.r_[probabilities, padded])


def _fit_exemplar_scorer(
    memory: Memory, refit: RefitResult, base_scores: torch.Tensor
) -> tuple[ExemplarScorer, np.ndarray]:
    """Return the scorer, and the calibration sample's (N,) adjusted scores, from out-of-fold cosine similarities."""
    pooled_features = memory.exemplars.pooled_features
    embeddings = refit.detector_set.lda.compute_embeddings(pooled_features)
    groups, group_names = _cluster_exemplars(memory, embeddings)
    cosines = torch.empty(len(base_scores), len(group_names))
    for fold in refit.fold_embeddings:
        centroids = compute_unit_centroids(fold.lda.compute_embeddings(pooled_features), groups)
        cosines[fold.rows] = fold.embeddings @ centroids.T
    scorer = ExemplarScorer(group_names).fit(
        Exemplars(embeddings, memory.exemplar_scores, groups), base_scores, cosines
    )
    return scorer, scorer.adjust_scores(base_scores, cosines)[0].numpy()


def _cluster_exemplars(memory: Memory, embeddings: torch.Tensor) -> tuple[torch.Tensor, list[str]]:
    """Return each exemplar's cluster index, with clusters formed within each label, and each cluster's label."""
    labels = memory.exemplars.labels
    groups, group_names = torch.empty_like(labels), list[str]()
    for label in labels.unique().tolist():
        members = embeddings[labels == label]
        clusters = cluster_unit_vectors(len(members), members.__getitem__)
        groups[labels == label] = len(group_names) + clusters
        group_names += [memory.exemplar_labels[label]] * (int(clusters.max()) + 1)
    return groups, group_names
