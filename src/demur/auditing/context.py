"""The data that all audit checks share: decoded images, their features, and values derived lazily from both."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from demur.auditing.duplicates import DuplicatePair, find_duplicate_pairs
from demur.auditing.label_noise import LabelAssessment, assess_labels
from demur.calibration.feature_store import FeatureStore
from demur.calibration.screening import compute_feature_outlier_scores
from demur.data.classes import Classes
from demur.data.cleaning import filter_outlier_mask, find_invalid_images
from demur.data.decoding import DecodedImages
from demur.data.patients import encode_ids, group_by_patient, label_connected_components
from demur.detectors.outliers import MIN_OUTLIER_SAMPLE_SIZE, OUTLIER_THRESHOLD
from demur.io.records import Frame
from demur.models.classifier import ModelSpec

LISTING_THRESHOLD = 0.7 * OUTLIER_THRESHOLD  # an audit also lists mild outliers, which `fit` would keep
MIN_IMAGES_FOR_OUTLIER_SCORES = 12
_SPLIT_ORDER = (None, "train", "val", "test")
_MIN_SIZE_FRACTION = 0.8  # file sizes that are closer say nothing about the quality of two copies


def _get_file_size(path: str) -> int:
    """Return the size in bytes, or 0 for an image that is no file."""
    try:
        return Path(path).stat().st_size
    except OSError:
        return 0


@dataclass
class AuditContext:
    """Every array has one entry per decoded image. Each property is computed when a check first reads it."""

    feature_store: FeatureStore
    unreadable_frames: list[Frame]
    classes: Classes
    model_spec: ModelSpec

    @property
    def images(self) -> DecodedImages:
        return self.feature_store.images

    @cached_property
    def series_ids(self) -> np.ndarray:
        return encode_ids(record.group_keys.series for record in self.images.records)

    @cached_property
    def patient_ids(self) -> np.ndarray:
        """The patients as the data declares them: a shared duplicate does not merge two patients."""
        return group_by_patient([record.group_keys for record in self.images.records], self.series_ids)

    @cached_property
    def split_ranks(self) -> np.ndarray:
        """0 for no split, and 1, 2 and 3 for train, val and test."""
        return np.array([_SPLIT_ORDER.index(record.split) for record in self.images.records])

    @cached_property
    def invalid_reasons(self) -> dict[int, str]:
        """The reason for each image whose pixels alone show it to be invalid, by index."""
        return find_invalid_images(self.images, self.feature_store.order, self.feature_store.labels)

    @cached_property
    def outlier_scores(self) -> np.ndarray:
        """The feature-space outlier score of each listed outlier, and 0 for all other images."""
        store, listed_scores = self.feature_store, np.zeros(len(self.images))
        if len(store.order) >= MIN_IMAGES_FOR_OUTLIER_SCORES:
            _, scores = compute_feature_outlier_scores(store, store.order, self.model_spec)
            mask = scores > (LISTING_THRESHOLD if len(scores) >= MIN_OUTLIER_SAMPLE_SIZE else OUTLIER_THRESHOLD)
            mask &= filter_outlier_mask(self.images, store.order, store.labels, mask)
            listed_scores[store.order] = scores * mask
        return listed_scores

    @cached_property
    def is_usable(self) -> np.ndarray:
        """Whether each image is neither invalid nor an outlier that `fit` would exclude."""
        is_invalid = np.isin(np.arange(len(self.images)), list(self.invalid_reasons))
        return (self.outlier_scores <= OUTLIER_THRESHOLD) & ~is_invalid

    @cached_property
    def duplicate_pairs(self) -> list[DuplicatePair]:
        return find_duplicate_pairs(self.feature_store, self.series_ids, self.patient_ids)

    @cached_property
    def _pairs_by_indices(self) -> dict[frozenset[int], DuplicatePair]:
        return {frozenset((pair.query, pair.reference)): pair for pair in self.duplicate_pairs}

    @cached_property
    def _max_similarities(self) -> dict[int, float]:
        pairs = sorted(self.duplicate_pairs, key=lambda pair: pair.similarity)
        return {index: pair.similarity for pair in pairs for index in (pair.query, pair.reference)}

    @cached_property
    def duplicate_ids(self) -> np.ndarray:
        """An id that each image shares with its duplicates."""
        edges = np.array([(pair.query, pair.reference) for pair in self.duplicate_pairs], int).reshape(-1, 2)
        return label_connected_components(len(self.images), *edges.T)

    @cached_property
    def duplicate_groups(self) -> list[list[int]]:
        """The indices of each set of duplicates. They are sorted by split, and within it the copy to keep is first."""
        groups = defaultdict(list)
        for index in sorted(self._max_similarities):
            groups[self.duplicate_ids[index]].append(index)
        crops = {pair.query for pair in self.duplicate_pairs if pair.is_crop}
        return [self._sort_copies(group, crops) for group in groups.values()]

    def _sort_copies(self, indices: list[int], crops: set[int]) -> list[int]:
        """Sort by split, then uncropped first, then by falling resolution. Among equals, a file that is much smaller
        than another with other pixels has lost more to compression, and comes later."""
        records = self.images.records
        ranks = {i: (self.split_ranks[i], i in crops, -records[i].source_pixel_count) for i in indices}
        sizes: dict[bytes, int] = defaultdict(int)
        for record in (records[index] for index in indices):
            sizes[record.group_keys.digest] = max(sizes[record.group_keys.digest], _get_file_size(record.path))
        max_sizes: dict[object, int] = defaultdict(int)
        for index, rank in ranks.items():
            max_sizes[rank] = max(max_sizes[rank], sizes[records[index].group_keys.digest])

        def compute_size_deficit(index: int) -> float:
            return max(0, _MIN_SIZE_FRACTION * max_sizes[ranks[index]] - sizes[records[index].group_keys.digest])

        return sorted(indices, key=lambda index: (ranks[index], compute_size_deficit(index)))

    def get_pair(self, duplicate: int, original: int) -> DuplicatePair:
        """Return the pair of two images of one duplicate group, approximated if they are linked only transitively."""
        if pair := self._pairs_by_indices.get(frozenset((duplicate, original))):
            return pair
        similarity = min(self._max_similarities[duplicate], self._max_similarities[original])
        is_exact = self.images.records[duplicate].group_keys.digest == self.images.records[original].group_keys.digest
        return DuplicatePair(duplicate, original, similarity, is_exact)

    @cached_property
    def label_assessment(self) -> LabelAssessment:
        store, groupings = self.feature_store, [self.patient_ids, self.series_ids]
        usable_indices = store.order[self.is_usable[store.order]]
        return assess_labels(store, usable_indices, self.model_spec, groupings, self.duplicate_ids)

    def select_typical_images(self, label: int, count: int = 2) -> list[int]:
        """Return the indices of the images closest to the class `label`, each from a different series."""
        store, assessment = self.feature_store, self.label_assessment
        is_candidate = (store.labels == label) & self.is_usable & (self.outlier_scores == 0)
        indices = store.order[is_candidate[store.order]]
        cosines = assessment.class_cosine[indices] * (assessment.predicted_class[indices] == label)
        indices = indices[np.argsort(-cosines, kind="stable")]
        for group_ids in (self.duplicate_ids, self.series_ids):
            indices = indices[np.sort(np.unique(group_ids[indices], return_index=True)[1])]
        return indices[:count].tolist()
