"""Checks of reviews against the memory, before a guard learns from them: feature outliers and misspelled classes."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from demur.calibration.screening import CERTAIN_OUTLIER_THRESHOLD, compute_feature_outlier_scores, get_deep_means
from demur.data.patients import count_patients, encode_ids
from demur.detectors.outliers import OUTLIER_SAMPLE_SIZE
from demur.errors import DemurError, format_list, format_option
from demur.incremental.replay import ReplayDataset
from demur.incremental.reviews import Reviews
from demur.incremental.spelling import NameRelation, compare_names
from demur.io.records import get_label_names, normalize_name
from demur.options import Names, parse_names
from demur.serialization.guard_state import GuardState

# Distances, as multiples of the 90th percentile of the memory's distances from its mean.
_MIN_CLASS_RADIUS, _MAX_CLASS_RADIUS, _MAX_EXEMPLAR_DISTANCE = 2.0, 5.0, 20.0
_CLASS_RADIUS_FACTOR = 3.0  # times the median distance of a class's images from its center

# Reviews are a class's most unusual images, which can reach an AUROC of 0.95 against its other images.
_MIN_MISSPELLING_AUROC, _MIN_CONTRAST_AUROC = 0.98, 0.7
_MIN_IMAGE_COUNT, _MIN_PATIENT_COUNT, _MAX_REFERENCE_COUNT = 5, 3, 200


@torch.no_grad()
def screen_reviews(reviews: Reviews, state: GuardState, replay: ReplayDataset, new_class: Names) -> Reviews:
    """Return `reviews` with their feature outliers marked.

    Raises DemurError if a new name is probably a misspelling, unless `new_class` has it.
    """
    pooled_features = reviews.store.read_feature(reviews.store.order, "pooled_features")
    is_outlier, is_extreme = _find_feature_outliers(pooled_features, reviews, state, replay)
    is_pixel_outlier = reviews.find_pixel_outliers(state)
    if (is_discarded := is_extreme & ~is_pixel_outlier).any():
        is_discarded &= ~reviews.predict(state).is_accepted
    checker = _NameChecker(pooled_features, reviews, ~is_outlier & ~is_pixel_outlier, replay)
    checker.check_new_names(set(map(normalize_name, parse_names(new_class))))
    return replace(reviews, is_feature_outlier=is_outlier, is_discarded=is_discarded)


def _find_feature_outliers(
    pooled_features: Tensor, reviews: Reviews, state: GuardState, replay: ReplayDataset
) -> tuple[np.ndarray, np.ndarray]:
    """Return (N,) masks of the outliers, and of those among them that are too far to be an image's features.

    An outlier is far from the memory's images, as `fit` measures it, and from the center of its own class: that of the
    stored images or, for a new label, of its reviews. So a new class is kept however far it is, if it is compact.
    """
    model_spec, classes, stored = state.classifier.model_spec, state.classifier.classes, replay.features
    sample_indices = np.arange(min(replay.memory.fitting.size, OUTLIER_SAMPLE_SIZE))
    scorer, _ = compute_feature_outlier_scores(stored, sample_indices, model_spec)
    means, stored_means = (
        get_deep_means(model_spec, {"pooled_features": features})["means"]
        for features in (pooled_features, stored.pooled_features)
    )
    origin = scorer.sample.mean(0)
    unit = (scorer.sample - origin).norm(dim=1).quantile(0.9).clamp(min=1e-6)
    rows, stored_rows = ((values / scorer.scale - origin) / unit for values in (means, stored_means))
    is_beyond_any_class = rows.norm(dim=1) > _MAX_CLASS_RADIUS
    is_outlier = is_beyond_any_class | (scorer.compute_outlier_scores(means) > CERTAIN_OUTLIER_THRESHOLD)
    labels = torch.from_numpy(encode_ids(reviews.get_label_keys(classes)))
    class_indices = classes.encode(reviews.labels)
    if is_outlier.any():
        is_subtype = torch.zeros_like(is_outlier)
        is_subtype[is_outlier] = scorer.find_subtypes(means[is_outlier], labels[is_outlier])
        is_outlier &= is_beyond_any_class | ~is_subtype
    for label in labels[is_outlier].unique():
        index = int((is_member := labels == label).int().argmax())
        if reviews.labels[index] is not None and classes.contains_label(reviews.labels[index]):
            class_rows = stored_rows if classes.multi_label else stored_rows[stored.labels == class_indices[index]]
            is_outlier &= ~(is_member & _is_within_class(rows, class_rows, is_trusted=True))
        elif is_member.sum() > 1:
            is_outlier &= ~(is_member & _is_within_class(rows, rows[is_member], is_trusted=False))
    return is_outlier.numpy(), (is_outlier & (rows.norm(dim=1) > _MAX_EXEMPLAR_DISTANCE)).numpy()


def _is_within_class(rows: Tensor, class_rows: Tensor, is_trusted: bool) -> Tensor:
    """Return the (N,) mask of the `rows` in a ball around the median of `class_rows`, which holds all trusted ones."""
    if not len(class_rows):
        return torch.zeros(len(rows), dtype=torch.bool)
    center = torch.from_numpy(np.median(class_rows.numpy(), 0))
    distances = (class_rows - center).norm(dim=1)
    radius = (_CLASS_RADIUS_FACTOR * distances.median()).clamp(_MIN_CLASS_RADIUS, _MAX_CLASS_RADIUS)
    return (rows - center).norm(dim=1) <= (radius.maximum(distances.max()) if is_trusted else radius)


class _NameChecker:
    """Compares each new name with the others by spelling and, where that leaves doubt, by the features of the images.

    Only the reviews in `is_inlier` count: an outlier is deferred or left out, whatever its name.
    """

    def __init__(self, pooled_features: Tensor, reviews: Reviews, is_inlier: np.ndarray, replay: ReplayDataset) -> None:
        self._pooled_features, self._reviews, self._replay = pooled_features, reviews, replay
        self._classes = replay.classifier.classes
        self._indices_by_key: dict[str, list[int]] = {}
        self._new_names: dict[str, str] = {}
        for index in np.flatnonzero(is_inlier).tolist():
            for name in get_label_names(reviews.labels[index]):
                self._indices_by_key.setdefault(normalize_name(name), []).append(index)
                if not self._classes.contains_label(name):
                    self._new_names.setdefault(normalize_name(name), name)

    def check_new_names(self, confirmed_keys: Collection[str]) -> None:
        """Raise DemurError that lists each new name outside `confirmed_keys` that may mean another class."""
        # Of two new names, the one with fewer images is the more likely mistake.
        keys = sorted(self._new_names, key=lambda key: (key not in confirmed_keys, -len(self._indices_by_key[key])))
        names, mistakes = [self._new_names[key] for key in keys], {}
        for position, (key, name) in enumerate(zip(keys, names, strict=True)):
            others = () if key in confirmed_keys else (*self._classes.names, *names[:position])
            relations = [(relation, other) for other in others if (relation := compare_names(name, other))]
            for relation, other in sorted(relations, key=lambda pair: pair[0].value):
                if not self._is_distinct(name, other, relation):
                    mistakes[name] = f"{name!r} is spelled nearly like {other!r} ({self._describe_images(key)})"
                    break
        if mistakes:
            raise DemurError(
                "a new class name may be a typo. Correct the labels or, if the class is really another, confirm it "
                f"with {format_option('new_class', ','.join(mistakes))}:{format_list(mistakes.values())}"
            )

    def _describe_images(self, key: str) -> str:
        store, (first, *others) = self._reviews.store, self._indices_by_key[key]
        return store.images.records[store.order[first]].name + (f" and {len(others)} more" if others else "")

    def _is_distinct(self, name: str, other: str, relation: NameRelation) -> bool:
        """A misspelling needs evidence that it is a class of its own, and a contrast none that it is not."""
        if relation is NameRelation.VARIANT:
            return False
        indices = self._indices_by_key[normalize_name(name)]
        patients, reference = self._reviews.get_patients()[indices], self._embed_class(other)
        if min(len(indices), len(reference)) < _MIN_IMAGE_COUNT or count_patients(patients) < _MIN_PATIENT_COUNT:
            return relation is NameRelation.CONTRAST
        embeddings = self._replay.lda.compute_embeddings(self._pooled_features[indices])
        if relation is NameRelation.CONTRAST:
            return compute_separation(embeddings, patients, reference) >= _MIN_CONTRAST_AUROC
        # Misclassified images differ from their own class too, but then resemble another.
        references = map(self._embed_class, dict.fromkeys([other, *self._classes.names]))
        return all(
            compute_separation(embeddings, patients, rows) >= _MIN_MISSPELLING_AUROC
            for rows in references
            if len(rows) >= _MIN_IMAGE_COUNT
        )

    def _embed_class(self, name: str) -> Tensor:
        """Return the unit embeddings of a sample of a known class's stored images, or of a new name's reviews."""
        stored = self._replay.features
        if (index := self._classes.get_index(name)) is None:
            features = self._pooled_features[self._indices_by_key[normalize_name(name)][:_MAX_REFERENCE_COUNT]]
        else:
            features = stored.pooled_features[(stored.labels == index).nonzero()[:_MAX_REFERENCE_COUNT, 0]]
        return self._replay.lda.compute_embeddings(features) if len(features) else features


def compute_separation(rows: Tensor, patients: np.ndarray, reference: Tensor) -> float:
    """Return the leave-pair-out AUROC of (N, D) `rows` against (M, D) `reference`, along the difference of their means.

    For each pair, the means omit the reference row and all rows of the same one of the (N,) `patients`.
    """
    groups = torch.from_numpy(encode_ids(patients.tolist()))
    patient_sums = torch.zeros(int(groups.max()) + 1, rows.shape[1]).index_add(0, groups, rows)
    means = (rows.sum(0) - patient_sums[groups]) / (len(rows) - groups.bincount()[groups, None])
    reference_means = (reference.sum(0) - reference) / (len(reference) - 1)
    margins = (rows * means).sum(1, keepdim=True) + (reference * reference_means).sum(1)
    return float((margins > rows @ reference_means.T + means @ reference.T).float().mean())
