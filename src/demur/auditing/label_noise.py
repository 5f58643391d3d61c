"""Label-noise detection: the posterior probability that each label is wrong, from out-of-fold classifier scores."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from demur.calibration.feature_store import FeatureStore
from demur.data.classes import NO_SINGLE_CLASS
from demur.data.cleaning import CleaningResult
from demur.data.patients import count_patients, group_by_shared_keys
from demur.data.splits import Fold, make_patient_folds
from demur.detectors.fitting import compute_discriminant_statistics, map_features
from demur.models.classifier import ModelSpec
from demur.models.features import Features
from demur.models.heads import ShrinkageLDA
from demur.stats.accumulators import Statistics
from demur.utils.console import track_progress

PRIOR_NOISE_RATE = 0.03
_MAX_CLASS_NOISE_RATE = 0.25  # without this cap, a rare class would be explained as label noise
_MAX_NOISE_MODEL_SAMPLES = 10_000
_PRIOR_WEIGHTS = torch.tensor([10.0, 3.0])  # of the LDA's and the kernel classifier's scores
_KERNEL_GAMMA, _KERNEL_RIDGE = 0.5, 0.5
_FOLD_COUNT = 5
_MIN_CLASS_SIZE = 3  # in the other folds, for a label to be assessed
_SUSPECT_PROBABILITY = 0.5


class LabelAssessment(NamedTuple):
    """(N,) arrays: the probability that the label is wrong, the predicted class, and the cosine to that class."""

    error_probability: np.ndarray
    predicted_class: np.ndarray
    class_cosine: np.ndarray

    @classmethod
    def create_empty(cls, count: int) -> Self:
        """Return the values of images that cannot be assessed: probability 0, and no predicted class."""
        return cls(np.zeros(count), np.full(count, NO_SINGLE_CLASS), np.zeros(count))


class KernelRidgeClassifier:
    """Gaussian-kernel ridge regression onto one-hot labels. It complements the LDA, which models only class means."""

    def __init__(self, statistics: Statistics) -> None:
        moments, sample = statistics["moments"], statistics["sample"]
        self.mean, self.scale = moments.mean.float(), moments.compute_clamped_std().float() * len(moments.mean) ** 0.5
        self.support = self._standardize(sample.rows)
        self.squared_norms = self.support.square().sum(1)
        targets = F.one_hot(sample.labels, len(moments.counts)) - 1 / len(moments.counts)
        gram = self._compute_kernel(self.support)
        self.coefficients = torch.linalg.solve(gram + _KERNEL_RIDGE * torch.eye(len(targets)), targets)

    def __call__(self, pooled_features: Tensor) -> Tensor:
        """Return (N, C) class scores."""
        return self._compute_kernel(self._standardize(pooled_features)) @ self.coefficients

    def _standardize(self, pooled_features: Tensor) -> Tensor:
        return (pooled_features.flatten(1) - self.mean) / self.scale

    def _compute_kernel(self, vectors: Tensor) -> Tensor:
        squared_distances = vectors.square().sum(1, keepdim=True) + self.squared_norms - 2 * vectors @ self.support.T
        return (-_KERNEL_GAMMA * squared_distances.clamp(0, 100)).exp()


def assess_labels(
    store: FeatureStore, indices: np.ndarray, spec: ModelSpec, groupings: list[np.ndarray], duplicate_ids: np.ndarray
) -> LabelAssessment:
    """Assess the labels of `indices` out of fold.

    The folds keep duplicates together, and so too the first of `groupings` (patients, series) that has enough groups.
    """
    labels = store.labels
    if count_patients(labels[indices][labels[indices] >= 0]) < 2:
        return LabelAssessment.create_empty(len(labels))
    for grouping in groupings:
        keys = [[("group", group), ("image", image)] for group, image in zip(grouping, duplicate_ids, strict=True)]
        group_ids = group_by_shared_keys(keys)
        if count_patients(group_ids[indices]) >= _FOLD_COUNT:
            break
    folds = make_patient_folds(CleaningResult(indices, group_ids, {}), labels, _FOLD_COUNT)
    initial = _assess_out_of_fold(store, folds, spec, labels >= 0)
    # Wrong labels bias the classifiers, so they are fitted again without the suspect ones.
    refit = _assess_out_of_fold(store, folds, spec, (labels >= 0) & (initial.error_probability < _SUSPECT_PROBABILITY))
    is_reassessed = refit.predicted_class != NO_SINGLE_CLASS
    return LabelAssessment(*(np.where(is_reassessed, new, old) for new, old in zip(refit, initial, strict=True)))


def _assess_out_of_fold(
    store: FeatureStore, folds: Sequence[Fold], spec: ModelSpec, is_trusted: np.ndarray
) -> LabelAssessment:
    assessment, fold_indices, fold_scores = LabelAssessment.create_empty(len(store.labels)), [], []
    for train, held_out in track_progress(folds, "Checking labels", len(folds)):
        train = train[is_trusted[train]]
        classes = np.flatnonzero(np.bincount(store.labels[train]) >= _MIN_CLASS_SIZE)
        held_out = held_out[np.isin(store.labels[held_out], [NO_SINGLE_CLASS, *classes])]
        if len(classes) > 1 and len(held_out):
            scores = _score_fold(store, train[np.isin(store.labels[train], classes)], held_out, spec)
            scores[:, np.setdiff1d(np.arange(spec.class_count), classes).tolist()] = -1
            fold_indices.append(held_out)
            fold_scores.append(scores)
    if fold_indices:
        indices, scores = np.concatenate(fold_indices), torch.cat(fold_scores)
        error_probability, predicted = _fit_noise_model(scores, torch.from_numpy(store.labels[indices]))
        assessment.error_probability[indices] = error_probability.numpy()
        assessment.predicted_class[indices] = predicted.numpy()
        assessment.class_cosine[indices] = scores[torch.arange(len(indices)), predicted, 0].numpy()
    return assessment


def _score_fold(store: FeatureStore, train: np.ndarray, held_out: np.ndarray, spec: ModelSpec) -> Tensor:
    """Return (len(held_out), C, 2) scores: the class cosines of `fit`'s LDA, and the kernel classifier's scores."""
    statistics = compute_discriminant_statistics(spec, store, train)
    lda, kernel_classifier = ShrinkageLDA().fit(statistics), KernelRidgeClassifier(statistics)

    def score_batch(features: Features) -> Features:
        pooled_features = features["pooled_features"].cpu()
        cosines = lda.compute_features(lda(pooled_features))["class_cosines"]
        return {"scores": torch.stack([cosines, kernel_classifier(pooled_features)], 2)}

    return map_features(store, held_out, ["pooled_features"], score_batch)["scores"]


def _fit_noise_model(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each label's (N,) error probability and the (N,) predicted classes, from (N, C, 2) classifier scores.

    The classifiers' weights and the class biases are the MAP estimate under a model of randomly flipped labels.
    """
    class_count, labeled_rows = scores.shape[1], torch.nonzero(labels >= 0)[:, 0]
    sample_rows = labeled_rows[:: 1 + len(labeled_rows) // _MAX_NOISE_MODEL_SAMPLES]
    class_prior = (torch.bincount(labels[labeled_rows], minlength=class_count) + 1) / (len(labeled_rows) + class_count)
    flip_rates = (_MAX_CLASS_NOISE_RATE * class_prior).clamp(max=PRIOR_NOISE_RATE / (class_count - 1))  # into a class
    log_scales, biases = torch.zeros_like(_PRIOR_WEIGHTS).requires_grad_(), torch.zeros(class_count).requires_grad_()

    def predict_probabilities(rows: Tensor) -> Tensor:
        return F.softmax((scores[rows] @ (_PRIOR_WEIGHTS * log_scales.clamp(-10, 10).exp()) + biases).double(), 1)

    def compute_likelihoods(rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the joint probabilities of the observed label and its being correct, and its being flipped."""
        label_probability = predict_probabilities(rows).gather(1, labels[rows, None])[:, 0]
        return (1 - PRIOR_NOISE_RATE) * label_probability, flip_rates[labels[rows]] * (1 - label_probability)

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        correct, flipped = compute_likelihoods(sample_rows)
        penalty = (log_scales.square().sum() + biases.square().sum()) / 2
        loss = (penalty - (correct + flipped).log().sum()) / max(1, len(sample_rows))
        loss.backward()
        return loss

    optimizer = torch.optim.LBFGS([log_scales, biases], max_iter=50, line_search_fn="strong_wolfe")
    optimizer.step(compute_loss)
    correct, flipped = compute_likelihoods(labeled_rows)
    posterior = torch.zeros(len(labels), dtype=torch.float64).index_put((labeled_rows,), flipped / (correct + flipped))
    return posterior.detach(), predict_probabilities(torch.arange(len(labels))).argmax(1)
