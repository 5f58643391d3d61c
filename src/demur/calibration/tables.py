"""Calibration tables: the scores of in-distribution images under models that were not fitted on them.

`fit`, `calibrate` and `learn` all take these scores from `score_held_out`, each over its own source of features.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from demur.calibration.feature_store import NON_FINITE_ACTIVATIONS, ExtractorRunner, FeatureStore
from demur.calibration.score_shift import (
    MIN_RESCORED_IMAGES,
    LearningCurve,
    compute_step_ratio,
    estimate_sample_size,
    sample_by_rank,
    shift_scores,
)
from demur.data.patients import encode_ids
from demur.data.splits import Splits
from demur.decision.calibration_table import CalibrationTable
from demur.decision.records import PRIMARY_DETECTOR
from demur.detectors.detector_set import DetectorSession, DetectorSet
from demur.detectors.fitting import FeatureSource, FitResult, FoldModel, concatenate_by_position, map_features
from demur.errors import DemurError
from demur.models.extractor import Extractor
from demur.models.features import Features
from demur.models.runtime import TorchRuntime
from demur.utils.console import logger


class HeldOutScores(NamedTuple):
    """The outputs of held-out images, with rows sorted as in their source's `order`."""

    indices: np.ndarray  # (N,)
    raw_scores: np.ndarray  # (N, detectors)
    probabilities: np.ndarray  # (N, classes)
    learning_curve: LearningCurve | None = None
    measured_rows: np.ndarray | None = None  # None if all were scored; otherwise the other rows are estimates

    @property
    def scores(self) -> np.ndarray:
        """The (N, detectors) scores, extrapolated from the folds' models to the full model if there is a curve."""
        return self.learning_curve.extrapolate(self.raw_scores) if self.learning_curve else self.raw_scores


def select_calibration_models(fit_result: FitResult, splits: Splits) -> list[FoldModel]:
    """Return the full model with the calibration split if there is one, and else the cross-fitted folds."""
    return [FoldModel(fit_result.detector_set, splits.calibrate)] if len(splits.calibrate) else fit_result.folds


@torch.no_grad()
def score_held_out(
    source: FeatureSource, fold_models: Sequence[FoldModel], double_folds: Sequence[FoldModel] = ()
) -> HeldOutScores:
    """Return each model's outputs for those of its held-out images that `source` holds.

    `double_folds` are models fitted on K−2 of the K folds. With them, the result also has a learning curve.
    """

    def score_fold(detector_set: DetectorSet, indices: np.ndarray) -> Features:
        session = DetectorSession(detector_set, source.session, source.device)

        def score_batch(features: Features) -> Features:
            scores, probabilities, _ = session(features)
            return {"scores": scores, "probabilities": probabilities}

        return map_features(source, indices, detector_set.required_features, score_batch)

    folds = [(detector_set, held_out[np.isin(held_out, source.order)]) for detector_set, held_out in fold_models]
    fold_outputs = [score_fold(*fold) for fold in folds if len(fold[1])]
    outputs = concatenate_by_position(fold_outputs)
    if not outputs["scores"].isfinite().all():
        raise DemurError(NON_FINITE_ACTIVATIONS)
    indices, scores, curve = source.order[outputs["positions"].numpy()], outputs["scores"].numpy(), None
    if double_folds and scores.size:
        double_fold = score_held_out(source, double_folds)
        is_shared = np.isin(indices, double_fold.indices)
        step_ratio = compute_step_ratio([fold["labels"].numpy() for fold in fold_outputs])
        curve = LearningCurve.from_scores(double_fold.scores, scores[is_shared], step_ratio)
    return HeldOutScores(indices, scores, outputs["probabilities"].numpy(), curve)


def build_calibration_tables(
    store: FeatureStore,
    fold_models: Sequence[FoldModel],
    patients: np.ndarray,
    other_runtimes: Sequence[TorchRuntime],
) -> dict[str, CalibrationTable]:
    """Return a table for the precision of `store`, then one for each other runtime: the rate must hold in all."""
    outputs = score_in_precisions(store, fold_models, other_runtimes)
    return {key: build_table(store, held_out, patients) for key, held_out in outputs.items()}


def score_in_precisions(
    store: FeatureStore,
    fold_models: Sequence[FoldModel],
    other_runtimes: Sequence[TorchRuntime],
    double_folds: Sequence[FoldModel] = (),
    select_rows: Callable[[HeldOutScores], np.ndarray] | None = None,
) -> dict[str, HeldOutScores]:
    """Return the held-out outputs by precision key: those of `store`, then each other runtime's, from a sample.

    `select_rows` returns rows of the former that the sample must include.
    """
    extractor, reference = store.runner.extractor, score_held_out(store, fold_models, double_folds)
    outputs = {store.precision_key: reference}
    required_rows = select_rows(reference) if select_rows else np.zeros(0, int)
    for runtime in other_runtimes:
        try:
            runner = ExtractorRunner(extractor, fold_models[0].detector_set.required_features, runtime)
            outputs[runner.precision_key] = _rescore(runner, store, fold_models, reference, required_rows)
        except (RuntimeError, TypeError, DemurError):
            if runtime.resolve_precision(bool(extractor.int8_graph)) != "bf16":
                raise
            logger.info("The model does not run in bfloat16, so the guard will always use float32")
    return outputs


def list_other_runtimes(extractor: Extractor, runtime: TorchRuntime) -> list[TorchRuntime]:
    """Return one runtime for each further precision that the extractor can run in on this machine."""
    candidates = [runtime, replace(runtime, precision="fp32"), replace(runtime, precision="auto")]
    if extractor.int8_graph:
        candidates.append(replace(runtime, device="cpu", precision="int8"))
    by_precision = {candidate.resolve_precision(bool(extractor.int8_graph)): candidate for candidate in candidates}
    return list(by_precision.values())[1:]


def build_table(store: FeatureStore, held_out: HeldOutScores, patients: np.ndarray) -> CalibrationTable:
    """Return the table of `held_out`. `patients` has an id for each of the store's images."""
    records = [store.images.records[index] for index in held_out.indices]
    return CalibrationTable(
        scores=held_out.scores,
        file=encode_ids(record.item_index for record in records),
        series=encode_ids(record.group_keys.series for record in records),
        patient=encode_ids(patients[held_out.indices].tolist()),
        probabilities=held_out.probabilities,
        labels=store.labels[held_out.indices],
    )


def _rescore(
    runner: ExtractorRunner,
    store: FeatureStore,
    fold_models: Sequence[FoldModel],
    reference: HeldOutScores,
    required_rows: np.ndarray,
) -> HeldOutScores:
    """Return `reference` in the runner's precision, estimated from a sample that grows if the scores shift much."""
    scores, probabilities = reference.raw_scores.copy(), reference.probabilities.copy()
    primary_scores, rescored_rows = reference.raw_scores[:, PRIMARY_DETECTOR], np.zeros(0, int)
    sample_size, description = MIN_RESCORED_IMAGES, f"Calibrating ({runner.precision})"
    for _ in range(2):
        sampled_rows = np.union1d(sample_by_rank(primary_scores, sample_size), required_rows)
        if len(rows := np.setdiff1d(sampled_rows, rescored_rows)):
            sample_store = FeatureStore(runner, store.images, reference.indices[rows], store.labels, description)
            _, scores[rows], probabilities[rows], *_ = score_held_out(sample_store, fold_models)
            rescored_rows = np.union1d(rescored_rows, rows)
        shifts = scores[rescored_rows, PRIMARY_DETECTOR] - primary_scores[rescored_rows]
        sample_size = estimate_sample_size(primary_scores, shifts)
    shifted_scores = shift_scores(reference.raw_scores, rescored_rows, scores[rescored_rows])
    return reference._replace(raw_scores=shifted_scores, probabilities=probabilities, measured_rows=rescored_rows)
