"""Cleaning of in-distribution images before fitting: shuffling, deduplication and removal of invalid images."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from demur.data.classes import NO_SINGLE_CLASS
from demur.data.decoding import DecodedImages
from demur.data.patients import encode_ids, group_by_patient, group_exact_duplicates, label_connected_components
from demur.errors import format_list
from demur.utils.console import logger

# Near-duplicate thumbnails differ by less than these fractions of their contrast and of the median pairwise distance.
_MAX_CONTRAST_FRACTION, _MAX_MEDIAN_DISTANCE_FRACTION = 0.06, 0.15
_PCA_COMPONENT_COUNT, _PCA_SAMPLE_SIZE, _NEIGHBOR_COUNT = 12, 1000, 8
_MAX_BLANK_CONTRAST = 0.02
_MAX_GRAY_SPREAD, _MIN_COLOR_SPREAD = 0.05, 12  # between channels, in pixel values
_MAX_INVALID_FRACTION = 0.2  # anything more frequent is part of the distribution
_MAX_LOGGED_IMAGES = 100


@dataclass(frozen=True)
class CleaningResult:
    """The usable frames in a reproducible random order, every frame's patient index, and exclusions by cause."""

    shuffled_indices: np.ndarray
    patients: np.ndarray
    excluded_counts: dict[str, int]


def clean_images(images: DecodedImages, labels: np.ndarray, seed: int = 0) -> CleaningResult:
    """Shuffle `images`, exclude duplicates and invalid images, and group the frames by patient."""
    records, duplicate_groups = images.records, group_duplicates(images)
    indices = shuffle_by_content(images, labels, seed)
    # Of an image that is in both the training and the validation split, the training copy is kept.
    training_first = indices[np.argsort([records[index].split == "val" for index in indices], kind="stable")]
    repeated = training_first[find_repeated_frames(images, duplicate_groups, training_first)]
    if len(repeated):
        logger.info("Excluded %d duplicate images; each image counts once", len(repeated))
    indices = indices[~np.isin(indices, repeated)]
    invalid = find_invalid_images(images, indices, labels)
    log_invalid_images(images, invalid)
    patients = group_by_patient([record.group_keys for record in records], duplicate_groups)
    excluded_counts = {"copies": len(repeated), "junk": len(invalid)}  # these keys are stored in the guard's history
    return CleaningResult(indices[~np.isin(indices, list(invalid))], patients, excluded_counts)


def shuffle_by_content(images: DecodedImages, labels: np.ndarray, seed: int) -> np.ndarray:
    """Return a permutation of all indices that depends on the pixels and the seed, and not on the input order."""
    keys = [hashlib.sha256(str(seed).encode() + record.group_keys.digest).digest() for record in images.records]
    return np.array(sorted(range(len(images)), key=lambda index: (keys[index], labels[index])))


def compute_contrast(thumbnails: np.ndarray) -> np.ndarray:
    """Return the (N,) RMS deviation of each (H, W, C) thumbnail from its mean color."""
    return np.sqrt(thumbnails.var((1, 2), dtype=np.float32).mean(1))


def compute_colorfulness(thumbnails: np.ndarray) -> np.ndarray:
    """Return the (N,) mean range across the channels of each (H, W, C) thumbnail."""
    return np.ptp(thumbnails, axis=3).mean((1, 2), dtype=np.float32)


def group_duplicates(images: DecodedImages) -> np.ndarray:
    """Return a group index for each frame. A group is one series or file, with its exact, resized or recoded copies.

    Only single images are searched for near-duplicates: adjacent slices of a volume would be false matches.
    """
    keys = [record.group_keys for record in images.records]
    groups, series = group_exact_duplicates(keys), encode_ids(key.series for key in keys)
    if not images.preprocessing.is_image:
        return groups
    first_frames = np.unique(groups, return_index=True)[1]
    singles = first_frames[np.bincount(series)[series[first_frames]] == 1]
    first, second = _find_near_duplicate_pairs(images.get_thumbnails(singles))
    return label_connected_components(len(first_frames), groups[singles[first]], groups[singles[second]])[groups]


def find_repeated_frames(images: DecodedImages, duplicate_groups: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return a mask over `indices` of the frames that duplicate an earlier series with the same label."""
    first_series: dict[object, str] = {}

    def is_repeated(index: int) -> bool:
        record = images.records[index]
        series = record.group_keys.series
        return first_series.setdefault((duplicate_groups[index], record.label), series) != series

    return np.array([is_repeated(index) for index in indices.tolist()], bool)


def _find_near_duplicate_pairs(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return index pairs. Candidates come from a k-d tree over a few principal components, in near-linear time."""
    from scipy.spatial import KDTree
    from scipy.spatial.distance import pdist

    if len(thumbnails) < 2:
        return np.zeros(0, int), np.zeros(0, int)
    # With this scale, the Euclidean distance is the RMS pixel difference.
    vectors = thumbnails.reshape(len(thumbnails), -1) / np.float32(thumbnails[0].size ** 0.5)
    sample = vectors[:: -(-len(vectors) // _PCA_SAMPLE_SIZE)]
    max_distance = _MAX_MEDIAN_DISTANCE_FRACTION * np.median(pdist(sample))
    thresholds = np.minimum(_MAX_CONTRAST_FRACTION * compute_contrast(thumbnails), max_distance)
    points = vectors @ np.linalg.svd(sample - sample.mean(0), full_matrices=False).Vh[:_PCA_COMPONENT_COUNT].T
    projected_distances, neighbors = KDTree(points).query(
        points, _NEIGHBOR_COUNT, distance_upper_bound=thresholds.max()
    )
    first, rank = np.nonzero(projected_distances < thresholds[:, None])
    second = neighbors[first, rank]
    distances = np.array([np.linalg.norm(vectors[a] - vectors[b]) for a, b in zip(first, second, strict=True)])
    is_duplicate = distances < np.minimum(thresholds[first], thresholds[second])
    return first[is_duplicate], second[is_duplicate]


def find_invalid_images(images: DecodedImages, indices: np.ndarray, labels: np.ndarray) -> dict[int, str]:
    """Return the reason, by frame index, for blank images, grayscale ones among color, and the reverse."""
    if not images.preprocessing.is_image:
        return {}
    thumbnails = images.get_thumbnails(indices)
    spread = compute_colorfulness(thumbnails)
    masks = {
        "it is grey, among images in colour": (spread < _MAX_GRAY_SPREAD) & (np.median(spread) > _MIN_COLOR_SPREAD),
        "it is in colour, among grey images": (spread > _MIN_COLOR_SPREAD) & (np.median(spread) < _MAX_GRAY_SPREAD),
        "it is blank": compute_contrast(thumbnails) < _MAX_BLANK_CONTRAST,
    }
    reasons: dict[int, str] = {}
    for reason, mask in masks.items():
        if mask.mean() < _MAX_INVALID_FRACTION:
            reasons |= dict.fromkeys(indices[filter_outlier_mask(images, indices, labels, mask)].tolist(), reason)
    return reasons


def filter_outlier_mask(
    images: DecodedImages, indices: np.ndarray, labels: np.ndarray, is_outlier: np.ndarray
) -> np.ndarray:
    """Return a mask over `indices` of the series that are mostly outliers, except in classes that are mostly outliers.

    Such a class is valid data, as are a few unusual slices of an otherwise normal volume.
    """

    def compute_outlier_fraction(groups: np.ndarray) -> np.ndarray:
        return (np.bincount(groups, is_outlier) / np.bincount(groups))[groups]

    series, classes = encode_ids(images.records[index].group_keys.series for index in indices), labels[indices]
    is_outlier_class = (compute_outlier_fraction(encode_ids(classes.tolist())) >= 0.5) & (classes != NO_SINGLE_CLASS)
    return (compute_outlier_fraction(series) > 0.5) & ~is_outlier_class


def log_invalid_images(images: DecodedImages, reasons: Mapping[int, str]) -> None:
    """Log a warning that lists the excluded frames, given the reason for each frame index."""
    if lines := list(dict.fromkeys(f"{images.records[index].name}: {reasons[index]}" for index in sorted(reasons))):
        logger.warning(
            "Excluded %d outlier images, which would make the guard accept similar ones. If they are valid, give them "
            "a class of their own:%s",
            len(lines),
            format_list(lines, _MAX_LOGGED_IMAGES),
        )
