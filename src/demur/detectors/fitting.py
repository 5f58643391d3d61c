"""Fitting and cross-fitting of the classifier heads and the detectors, from the features of ID images."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch

from demur.data.splits import Fold, Splits
from demur.detectors.base import Detector, FeatureBatch, TuningData, concatenate_features
from demur.detectors.detector_set import DetectorSession, DetectorSet, get_extractor_features
from demur.models.classifier import ClassifierHeads, ModelSpec
from demur.models.extractor import ExtractorSession, LinearHead
from demur.models.features import Features
from demur.models.heads import LOGISTIC_SAMPLE_SIZE, CosineClassifier, LogisticHead, ShrinkageLDA, fit_temperature
from demur.stats.accumulators import Moments, Statistics, merge_statistics
from demur.utils import distributed
from demur.utils.console import track_progress

_TEMPERATURE_SAMPLE_SIZE = 4000


class FeatureSource(Protocol):
    """The features of the images whose shuffled indices are `order`. Under `torchrun`, each process holds a shard."""

    session: ExtractorSession
    device: torch.device
    order: np.ndarray

    def iter_batches(self, indices: np.ndarray, names: Collection[str]) -> Iterator[FeatureBatch]:
        """Yield the features `names` of this process's shard of `indices`, on the CPU."""


def map_features(
    source: FeatureSource, indices: np.ndarray, names: Collection[str], function: Callable[[Features], Features]
) -> Features:
    """Apply `function` to the features `names` of each batch of `indices`, on the device of `source`. Return the
    outputs of all processes on the CPU, with `labels` and `positions`, sorted by position."""
    shard = []
    for batch in source.iter_batches(indices, names):
        outputs = function({name: values.to(source.device) for name, values in batch.features.items()})
        outputs = outputs | {"labels": batch.labels, "positions": batch.positions}
        shard.append({name: values.cpu() for name, values in outputs.items()})
    return concatenate_by_position(batch for batches in distributed.gather_objects(shard) for batch in batches)


def concatenate_by_position(batches: Iterable[Features]) -> Features:
    features = concatenate_features(batches)
    order = features["positions"].argsort()
    return {name: values[order] for name, values in features.items()}


@dataclass(frozen=True)
class FitSpec:
    """What to fit. `model_head` is the model's linear head, which is used where no cosine classifier is fitted."""

    model_spec: ModelSpec
    detector_types: Mapping[str, type[Detector]]
    model_head: LinearHead | None
    with_discriminant: bool = False

    @property
    def required_features(self) -> frozenset[str]:
        return get_extractor_features(self.model_spec, self.detector_types.values()) | {"pooled_features"}

    @property
    def has_discriminant(self) -> bool:
        names = {name for detector_type in self.detector_types.values() for name in detector_type.required_features}
        is_required = not names.isdisjoint(self.model_spec.derived_features)
        return is_required or self.with_discriminant or self.model_spec.has_cosine_classifier


class FoldModel(NamedTuple):
    """A detector set, and the indices of the images that it was not fitted on."""

    detector_set: DetectorSet
    held_out: np.ndarray


class FitResult(NamedTuple):
    """The fit on all images, the fits that lack one fold or two, and the LDA statistics that a guard's memory keeps."""

    detector_set: DetectorSet
    folds: list[FoldModel]
    double_folds: list[FoldModel]
    discriminant_statistics: Statistics


@torch.no_grad()
def fit_detectors(
    spec: FitSpec,
    source: FeatureSource,
    splits: Splits,
    outliers: FeatureSource | None = None,
    evicted_moments: Moments | None = None,
) -> FitResult:
    """Fit on all images and without each fold, then tune every fit on the same out-of-fold measurements.

    `evicted_moments` are those of further images whose features were not kept. Every LDA includes them.
    """
    result = fit_untuned(spec, source, splits, evicted_moments)
    detector_sets = [result.detector_set, *(fold.detector_set for fold in result.folds + result.double_folds)]
    for name in spec.detector_types:
        tuning = make_tuning_data(name, result, source, outliers)
        for detector in dict.fromkeys(detector_set.detectors[name] for detector_set in detector_sets):
            detector.tune(tuning)
    return result


def fit_untuned(
    spec: FitSpec, source: FeatureSource, splits: Splits, evicted_moments: Moments | None = None
) -> FitResult:
    """Fit the heads and the detectors on all images and without each fold, but do not call `Detector.tune`."""
    model_spec, folds, double_folds = spec.model_spec, splits.get_folds(), splits.get_double_folds()
    # Keyed by identity, since a fold with a separate tuning set shares the fit on all images.
    subsets = {id(indices): indices for indices in (splits.fit, *(fold.fit for fold in folds + double_folds))}
    heads = {key: ClassifierHeads() for key in subsets}
    compute_statistics = partial(compute_discriminant_statistics, model_spec, source, evicted_moments=evicted_moments)
    statistics = compute_statistics(splits.fit)
    if spec.has_discriminant:
        for key, indices in track_progress(subsets.items(), "Fitting classes", len(subsets)):
            heads[key].lda = ShrinkageLDA().fit(statistics if indices is splits.fit else compute_statistics(indices))
    if model_spec.has_cosine_classifier:
        temperature = _fit_temperature(source, [(heads[id(fold.fit)], fold.held_out) for fold in folds])
        class_count = model_spec.class_count
        for subset_heads, indices in zip(heads.values(), subsets.values(), strict=True):
            assert subset_heads.lda is not None
            subset_heads.cosine_classifier = CosineClassifier().fit(subset_heads.lda, temperature)
            if "features" in spec.required_features:
                sample = map_features(source, indices[:LOGISTIC_SAMPLE_SIZE], ["features"], dict)
                subset_heads.logistic_head = LogisticHead().fit(sample["features"], sample["labels"], class_count)
    detector_sets = {
        key: _fit_detector_set(spec, heads[key], source, indices)
        for key, indices in track_progress(subsets.items(), "Fitting detectors", len(subsets))
    }

    def get_models(fold_list: list[Fold]) -> list[FoldModel]:
        return [FoldModel(detector_sets[id(fold.fit)], fold.held_out) for fold in fold_list]

    return FitResult(detector_sets[id(splits.fit)], get_models(folds), get_models(double_folds), statistics)


def _iter_labeled_batches(
    model_spec: ModelSpec, source: FeatureSource, indices: np.ndarray, names: Collection[str]
) -> Iterator[FeatureBatch]:
    """Yield batches in which an image with no single label has the model's predicted class as its pseudo-label."""
    for batch in source.iter_batches(indices, model_spec.get_extractor_features({"logits", *names})):
        if not model_spec.has_cosine_classifier and (batch.labels < 0).any():
            batch = replace(batch, labels=batch.labels.where(batch.labels >= 0, batch.features["logits"].argmax(1)))
        yield batch


def compute_discriminant_statistics(
    model_spec: ModelSpec, source: FeatureSource, indices: np.ndarray, evicted_moments: Moments | None = None
) -> Statistics:
    """Return the argument of `ShrinkageLDA.fit` for `indices`, merged over all processes."""
    class_count = model_spec.class_count
    shard_statistics = merge_statistics(
        ShrinkageLDA.compute_statistics(batch.features["pooled_features"], batch.labels, batch.positions, class_count)
        for batch in _iter_labeled_batches(model_spec, source, indices, ["pooled_features"])
    )
    evicted_statistics = {} if evicted_moments is None else {"moments": evicted_moments}
    return merge_statistics([*distributed.gather_objects(shard_statistics), evicted_statistics])


def _fit_temperature(source: FeatureSource, folds: Sequence[tuple[ClassifierHeads, np.ndarray]]) -> torch.Tensor:
    def compute_cosines(heads: ClassifierHeads, features: Features) -> Features:
        return {"cosines": heads({"pooled_features": features["pooled_features"].cpu()})["class_cosines"]}

    images_per_fold = _TEMPERATURE_SAMPLE_SIZE // len(folds)
    out_of_fold = concatenate_features(
        map_features(source, held_out[:images_per_fold], ["pooled_features"], partial(compute_cosines, heads))
        for heads, held_out in folds
    )
    is_labeled = out_of_fold["labels"] >= 0
    return fit_temperature(out_of_fold["cosines"][is_labeled], out_of_fold["labels"][is_labeled])


def _fit_detector_set(spec: FitSpec, heads: ClassifierHeads, source: FeatureSource, indices: np.ndarray) -> DetectorSet:
    detectors = {name: detector_type(spec.model_spec) for name, detector_type in spec.detector_types.items()}
    feature_names = {name for detector in detectors.values() for name in detector.fitting_features}
    batches = _iter_labeled_batches(spec.model_spec, source, indices, feature_names)
    if feature_names & spec.model_spec.derived_features:
        batches = (replace(batch, features=heads(batch.features)) for batch in batches)
    parts = ({name: detector.compute_statistics(batch)} for batch in batches for name, detector in detectors.items())
    statistics = merge_statistics(distributed.gather_objects(merge_statistics(parts)))
    for name, detector in detectors.items():
        detector.fit(statistics.pop(name), heads.get_linear_head(detector.required_features) or spec.model_head)
    return DetectorSet(spec.model_spec, heads, detectors)


def make_tuning_data(name: str, result: FitResult, source: FeatureSource, outliers: FeatureSource | None) -> TuningData:
    """Return the measurements of the detector `name`: out-of-fold for `source`, and by the full fit for `outliers`."""
    max_images = result.detector_set.detectors[name].max_tuning_images

    def measure(detector_set: DetectorSet, images: FeatureSource, indices: np.ndarray) -> Features:
        detector_set = replace(detector_set, detectors={name: detector_set.detectors[name]})
        session = DetectorSession(detector_set, images.session, images.device)
        detector, pipeline, names = session.detectors[0], session.pipeline, detector_set.required_features
        return map_features(images, indices, names, lambda batch: detector.measure(pipeline.heads(batch), pipeline))

    def measure_id() -> Features:
        count = max_images // len(result.folds)
        return concatenate_features(measure(fold.detector_set, source, fold.held_out[:count]) for fold in result.folds)

    if outliers is None:
        return TuningData(measure_id)
    return TuningData(measure_id, partial(measure, result.detector_set, outliers, outliers.order[:max_images]))
