"""Exact and near-duplicate detection: nearest neighbors give candidate pairs, and image registration verifies them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import dctn
from torch import Tensor

from demur.auditing import alignment
from demur.calibration.feature_store import FeatureStore
from demur.calibration.screening import get_mean_pool
from demur.data.cleaning import compute_contrast, group_duplicates
from demur.data.decoding import DecodedImages, DiskArray, iter_batches
from demur.data.patients import group_exact_duplicates
from demur.detectors.fitting import map_features
from demur.models.features import Features
from demur.utils.console import track_progress

NEIGHBOR_BLOCK_SIZE = 4096
_PARTITION_ROUNDS = 4
_MIN_NEIGHBORS, _MAX_NEIGHBORS, _PAIR_BUDGET = 2, 30, 20_000
_PCA_SAMPLE_SIZE, _PCA_COMPONENTS, _DCT_FREQUENCIES = 1000, 128, 10
_BATCH_SIZE = 64
_MIN_COARSE_CORRELATION, _REFINED_PAIRS_PER_IMAGE = 0.55, 2
_MIN_SIMILARITY, _MAX_SHADING_ERROR = 0.85, 2.5
_MIN_COMPRESSED_SIMILARITY, _MAX_COMPRESSED_SHADING_ERROR = 0.6, 1.5  # compression erodes detail but not shading
_MAX_BACKGROUND_SIMILARITY = 0.5
_MAX_CROP_AREA = 0.95
_MIN_SAME_PATIENT_SIMILARITY = 0.95  # an adjacent slice or a second photograph is nearly a duplicate
_MIN_DISTANCE_RATIO = 4  # between the next closest image of the same patient and the duplicate
_MIN_CONTRAST = 1.0


class DuplicatePair(NamedTuple):
    """Two image indices. If one image is a crop of the other, it is `query`."""

    query: int
    reference: int
    similarity: float
    is_exact: bool = False
    is_crop: bool = False
    is_reoriented: bool = False

    @property
    def description(self) -> str:
        changes = ["cropped"] * self.is_crop + ["mirrored or turned"] * self.is_reoriented
        return "the same pixels" if self.is_exact else ", and ".join(changes) or "saved again, resized or edited"

    @property
    def confidence(self) -> float:
        """1 for an exact duplicate; otherwise linear in the similarity, from 0.5 at the lowest accepted value."""
        margin = (self.similarity - _MIN_COMPRESSED_SIMILARITY) / (1 - _MIN_COMPRESSED_SIMILARITY)
        return 1.0 if self.is_exact else 0.5 + 0.49 * margin


def find_duplicate_pairs(store: FeatureStore, series_ids: np.ndarray, patient_ids: np.ndarray) -> list[DuplicatePair]:
    """Return enough pairs to connect all duplicates. `series_ids` and `patient_ids` have one entry per image."""
    # Unrelated volumes share their empty slices, so a blank image counts only if it is alone in its series.
    is_blank = compute_contrast(store.images.get_thumbnails(store.order)) < _MIN_CONTRAST
    is_singleton = np.bincount(series_ids)[series_ids] == 1
    indices = store.order[~is_blank | is_singleton[store.order]]
    exact_pairs = list(_iter_exact_duplicates(store.images, np.sort(indices)))
    distinct_indices = indices[~np.isin(indices, [pair.query for pair in exact_pairs])]
    near_pairs = list(_iter_near_duplicates(store, distinct_indices, series_ids))
    pairs = exact_pairs + _drop_adjacent_slices(near_pairs, series_ids, patient_ids)
    series_sizes = np.bincount(series_ids[indices], minlength=len(series_ids))
    return _drop_partial_series_matches(pairs, store.images, series_ids, series_sizes)


def _iter_exact_duplicates(images: DecodedImages, indices: np.ndarray) -> Iterator[DuplicatePair]:
    """Yield pixel-identical pairs from different files. Frames of one file may repeat, as in a static video."""
    first_by_digest: dict[bytes, int] = {}
    for index in indices.tolist():
        first = first_by_digest.setdefault(images.records[index].group_keys.digest, index)
        if images.records[first].item_index != images.records[index].item_index:
            yield DuplicatePair(index, first, 1.0, is_exact=True)


def _drop_adjacent_slices(
    pairs: list[DuplicatePair], series_ids: np.ndarray, patient_ids: np.ndarray
) -> list[DuplicatePair]:
    """Keep each slice's best match in each other series. A match within a patient must also pass a ratio test."""
    same_patient_pairs: dict[int, list[DuplicatePair]] = defaultdict(list)
    for pair in pairs:
        if patient_ids[pair.query] == patient_ids[pair.reference] and not (pair.is_reoriented or pair.is_crop):
            same_patient_pairs[pair.query].append(pair)
            same_patient_pairs[pair.reference].append(pair)

    def is_distinctive(pair: DuplicatePair) -> bool:
        competitors = same_patient_pairs[pair.query] + same_patient_pairs[pair.reference]
        next_best = max((other.similarity for other in competitors if other != pair), default=0)
        passes_ratio = _MIN_DISTANCE_RATIO * (1 - pair.similarity) < 1 - next_best
        return pair.similarity >= _MIN_SAME_PATIENT_SIMILARITY and (pair.is_reoriented or pair.is_crop or passes_ratio)

    kept_pairs, matched_keys = [], set[tuple[int, int]]()
    for pair in sorted(pairs, key=lambda pair: -pair.similarity):
        keys = {(pair.query, series_ids[pair.reference]), (pair.reference, series_ids[pair.query])}
        if not keys & matched_keys and (patient_ids[pair.query] != patient_ids[pair.reference] or is_distinctive(pair)):
            kept_pairs.append(pair)
            matched_keys |= keys
    return kept_pairs


def _drop_partial_series_matches(
    pairs: list[DuplicatePair], images: DecodedImages, series_ids: np.ndarray, series_sizes: np.ndarray
) -> list[DuplicatePair]:
    """Keep the pairs between two series only if they cover most of the shorter one, or are exact duplicates."""
    exact_ids = group_exact_duplicates([record.group_keys for record in images.records])
    series_pairs = [frozenset(series_ids[[pair.query, pair.reference]].tolist()) for pair in pairs]
    matched_indices: dict[frozenset[int], set[int]] = defaultdict(set)
    for pair, series_pair in zip(pairs, series_pairs, strict=True):
        matched_indices[series_pair] |= {pair.query, pair.reference}
    duplicated_series = {
        series_pair
        for series_pair, indices in matched_indices.items()
        if any(2 * count > series_sizes[series] for series, count in Counter(series_ids[list(indices)]).items())
    }
    return [
        pair
        for pair, series_pair in zip(pairs, series_pairs, strict=True)
        if exact_ids[pair.query] == exact_ids[pair.reference] or series_pair in duplicated_series
    ]


def _iter_near_duplicates(store: FeatureStore, indices: np.ndarray, series_ids: np.ndarray) -> Iterator[DuplicatePair]:
    """Yield verified pairs from different series among `indices`, which follow the store's order."""
    if len(np.unique(series_ids[indices])) < 2:
        return
    gray_images = _cache_gray_images(store.images)
    batches = iter_batches(range(len(gray_images)), _BATCH_SIZE)
    descriptors = torch.cat([alignment.compute_descriptors(_read_images(gray_images, rows)).half() for rows in batches])
    pairs = _find_candidate_pairs(store, indices, gray_images)
    pairs = pairs[np.not_equal(*series_ids[pairs].T)]
    if not len(pairs):
        return
    pairs = np.concatenate([pairs, pairs[:, ::-1]])  # either image may be the crop
    count = len(pairs)
    coarse = alignment.CoarseAlignment(torch.empty(count), torch.empty(count, dtype=torch.long), torch.empty(count, 4))
    for rows in track_progress(iter_batches(range(count), _BATCH_SIZE), "Searching for duplicates", count, len):
        queries, references = (descriptors[column].float() for column in pairs[rows].T)
        for values, batch_values in zip(coarse, alignment.search_alignment(queries, references), strict=True):
            values[rows] = batch_values
    selected_rows = _select_best_pairs(pairs, coarse.correlation.numpy())
    pairs, coarse = pairs[selected_rows], coarse.select(selected_rows)
    metrics = torch.empty(3, len(pairs))
    for rows in track_progress(iter_batches(range(len(pairs)), _BATCH_SIZE), "Aligning duplicates", len(pairs), len):
        queries, references = (_read_images(gray_images, column) for column in pairs[rows].T.tolist())
        metrics[:, rows] = torch.stack(alignment.refine_and_compare(queries, references, coarse.select(rows)))
    similarity, shading_error, area_fraction = metrics.numpy()
    for row in np.flatnonzero(_verify_pairs(pairs, similarity, shading_error, indices)):
        query, reference = pairs[row].tolist()
        is_crop, is_reoriented = bool(area_fraction[row] < _MAX_CROP_AREA), bool(coarse.orientation[row])
        yield DuplicatePair(query, reference, min(1.0, float(similarity[row])), False, is_crop, is_reoriented)


def _verify_pairs(pairs: np.ndarray, similarity: np.ndarray, rmse: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the mask of the aligned `pairs` that are duplicates, from their detail `similarity` and shading `rmse`.

    If unrelated images share little detail, detail alone decides, which also finds duplicates with another brightness
    or window. Fundus photographs share their rim and small radiographs their ribs, so their shading must match too.
    """
    same_shading, background = rmse <= _MAX_SHADING_ERROR, np.zeros(indices.max() + 1)
    np.maximum.at(background, pairs[~same_shading], similarity[~same_shading, None])
    detail_suffices = np.median(background[indices]) < _MAX_BACKGROUND_SIMILARITY
    is_recompressed = (similarity >= _MIN_COMPRESSED_SIMILARITY) & (rmse <= _MAX_COMPRESSED_SHADING_ERROR)
    return is_recompressed | ((similarity >= _MIN_SIMILARITY) & (same_shading | detail_suffices))


def _select_best_pairs(pairs: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """Return the rows of each image's best pairs. The second half of `pairs` reverses the first; the better is used."""
    half = len(pairs) // 2
    rows = np.arange(half) + half * (correlation[half:] > correlation[:half])
    rows = rows[correlation[rows] >= _MIN_COARSE_CORRELATION]
    rows = rows[np.argsort(-correlation[rows], kind="stable")]
    endpoints = pairs[rows].ravel()
    order = np.argsort(endpoints, kind="stable")
    ranks = np.arange(len(endpoints)) - np.searchsorted(endpoints[order], endpoints[order])
    return rows[np.unique(order[ranks < _REFINED_PAIRS_PER_IMAGE] // 2)]


def _find_candidate_pairs(store: FeatureStore, indices: np.ndarray, gray_images: DiskArray) -> np.ndarray:
    """Return (P, 2) unique pairs: neighbors by features and by spectrum, and the duplicates that `fit` would find."""
    neighbor_count = int(np.clip(_PAIR_BUDGET // len(indices), _MIN_NEIGHBORS, _MAX_NEIGHBORS))
    feature_pairs = find_neighbor_pairs(_project_features(store, indices), neighbor_count)
    spectrum_pairs = find_neighbor_pairs(_compute_spectra(gray_images, indices), neighbor_count // 2)
    _, first_rows, inverse = np.unique(group_duplicates(store.images)[indices], return_index=True, return_inverse=True)
    fit_pairs = np.column_stack([np.arange(len(indices)), first_rows[inverse]])
    return np.unique(np.sort(indices[np.concatenate([feature_pairs, spectrum_pairs, fit_pairs])]), axis=0)


def _project_features(store: FeatureStore, indices: np.ndarray) -> Tensor:
    """Return unit PCA projections of the mean-pooled features, partly whitened to stress within-class variation."""
    sample = map_features(store, indices[:_PCA_SAMPLE_SIZE], ["pooled_features"], get_mean_pool)["means"]
    mean, std = sample.mean(0), sample.std(0)
    scale = std + 0.05 * std.mean() + 1e-12
    _, singular_values, components = torch.linalg.svd((sample - mean) / scale, full_matrices=False)
    projection = (components / (singular_values[:, None] + 1e-6).sqrt())[:_PCA_COMPONENTS].T / scale[:, None]

    def project_batch(features: Features) -> Features:
        return {"projected": F.normalize((get_mean_pool(features)["means"] - mean) @ projection)}

    return map_features(store, indices, ["pooled_features"], project_batch)["projected"]


def _compute_spectra(gray_images: DiskArray, indices: np.ndarray) -> Tensor:
    """Return unit vectors of low-frequency DCT magnitudes, which are invariant to flips and 90° rotations."""
    size, batch_spectra = _DCT_FREQUENCIES, []
    frequencies, (rows, columns) = np.hypot(*np.indices((size, size), np.float32)), np.triu_indices(size)
    for batch in iter_batches(indices.tolist(), _BATCH_SIZE):
        magnitudes = np.abs(dctn(_read_images(gray_images, batch).numpy(), axes=(1, 2))[:, :size, :size]) * frequencies
        symmetric = magnitudes + magnitudes.transpose(0, 2, 1)
        batch_spectra.append(F.normalize(torch.from_numpy(symmetric[:, rows, columns])))
    spectra = torch.cat(batch_spectra)
    return F.normalize(spectra - spectra.mean(0))


def _cache_gray_images(images: DecodedImages) -> DiskArray:
    """Return every image as 48×48 grayscale float16, on disk."""
    gray_images = DiskArray()
    for batch in iter_batches(range(len(images)), _BATCH_SIZE // 4):
        pixels = images.read_pixels(batch)
        values = pixels if pixels.dtype == np.uint8 else images.preprocessing.to_pixel_values(pixels)
        gray = torch.from_numpy(values.astype(np.float32) @ np.full(values.shape[3], 1 / values.shape[3], np.float32))
        for image in alignment.resize_images(gray, alignment.IMAGE_SIZE).clamp(-60_000, 60_000).half():
            gray_images.append(image.numpy())
    return gray_images


def _read_images(gray_images: DiskArray, indices: list[int]) -> Tensor:
    return torch.from_numpy(gray_images.read_rows(indices)).float()


def find_neighbor_pairs(vectors: Tensor, count: int) -> np.ndarray:
    """Return (N·count, 2) index pairs of each of N unit `vectors` with its `count` nearest neighbors by cosine.

    The search is exact up to `NEIGHBOR_BLOCK_SIZE` vectors. Beyond that it is limited to the leaves of several random
    projection trees, so that time is linear in N, not quadratic.
    """
    count = min(count, len(vectors) - 1, NEIGHBOR_BLOCK_SIZE // 2 - 1)
    cosines, neighbors = torch.full((len(vectors), count), -torch.inf), torch.full((len(vectors), count), -1)
    generator = torch.Generator().manual_seed(0)
    for _ in range(1 if len(vectors) <= NEIGHBOR_BLOCK_SIZE else _PARTITION_ROUNDS):
        for block in _partition_vectors(vectors, torch.arange(len(vectors)), generator):
            new_cosines, positions = (vectors[block] @ vectors[block].T).fill_diagonal_(-torch.inf).topk(count)
            is_repeated = (block[positions][:, :, None] == neighbors[block][:, None]).any(2)
            new_cosines[is_repeated] = -torch.inf
            cosines[block], best = torch.cat([cosines[block], new_cosines], 1).topk(count)
            neighbors[block] = torch.cat([neighbors[block], block[positions]], 1).gather(1, best)
    return np.column_stack([np.arange(len(vectors)).repeat(count), neighbors.flatten().numpy()])


def _partition_vectors(vectors: Tensor, indices: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Yield blocks of `indices`, from recursive median splits along random directions of high variance."""
    if len(indices) <= NEIGHBOR_BLOCK_SIZE:
        yield indices
        return
    sample = vectors[indices[torch.randint(len(indices), (256,), generator=generator)]]
    sample = sample - sample.mean(0)
    direction = torch.randn(len(sample), generator=generator) @ sample @ sample.T @ sample
    projections = torch.cat([vectors[chunk] @ direction for chunk in indices.split(NEIGHBOR_BLOCK_SIZE)])
    for half in indices[projections.argsort(stable=True)].chunk(2):
        yield from _partition_vectors(vectors, half, generator)
