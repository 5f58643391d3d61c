"""Running an extractor once over decoded images, and storing the features on disk for fitting and calibration."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import torch

from demur.data.decoding import DecodedImages, DiskArray, iter_batches
from demur.data.patients import encode_ids
from demur.decision.records import PRIMARY_DETECTOR
from demur.detectors.base import FeatureBatch, concatenate_features
from demur.detectors.detector_set import DetectorSession, DetectorSet
from demur.detectors.fitting import map_features
from demur.detectors.outliers import PixelCheck, compute_pixel_statistics, has_pixel_check
from demur.errors import DemurError, format_option
from demur.inference.backend import PIXEL_STATISTICS
from demur.models.extractor import Extractor
from demur.models.features import Features
from demur.models.runtime import TorchRuntime, get_precision_key
from demur.serialization.memory import MAX_MEMORY_IMAGES, FeatureSample
from demur.stored_keys import MEMORY_PRECISIONS
from demur.utils import distributed
from demur.utils.console import track_progress

_MEMORY_FEATURES = frozenset({"pooled_features", "logits"})
NON_FINITE_ACTIVATIONS = "the model's activations are NaN or infinite on in-distribution images; check its weights"
# Stored features are read in large batches, since merging statistics costs the same for any batch size.
_MAX_READ_IMAGES, _MAX_READ_BYTES = 256, 64_000_000
# A feature that is larger than the pixels is stored only up to this total. Beyond it, the model runs again.
_MAX_STORED_BYTES = 4_000_000_000
_MAX_CACHED_BYTES = 200_000_000


class ExtractorRunner:
    """An extractor session that takes (N, H, W, C) pixel arrays and returns `required_features` on the CPU."""

    def __init__(self, extractor: Extractor, required_features: Collection[str], runtime: TorchRuntime) -> None:
        self.extractor, self.required_features, self.runtime = extractor, frozenset(required_features), runtime
        self.device, self.precision = runtime.get_device(), runtime.resolve_precision(bool(extractor.int8_graph))
        self.precision_key = get_precision_key(self.device, self.precision)
        self.session = extractor.create_session(required_features, self.device, self.precision)
        self.batch_size = runtime.get_batch_size(extractor.preprocessing, per_image=self.precision == "int8")
        self._cache: dict[bytes, Features] = {}

    def extract_and_cache(self, pixels: np.ndarray) -> Features:
        """Return the features for a check that precedes the main pass, and cache them for that pass."""
        features = self.extract(pixels)
        free_slots = _MAX_CACHED_BYTES // sum(values[0].nbytes for values in features.values()) - len(self._cache)
        self._cache.update(zip(_hash_images(pixels[: max(0, free_slots)]), _split_rows(features), strict=False))
        return features

    def extract(self, pixels: np.ndarray) -> Features:
        """Return the features of a batch, each with N rows. Cached rows are used once, and then released."""
        if not self._cache:
            return self._run_model(pixels)
        rows = {index: self._cache.pop(key) for index, key in enumerate(_hash_images(pixels)) if key in self._cache}
        if uncached := [index for index in range(len(pixels)) if index not in rows]:
            rows.update(zip(uncached, _split_rows(self._run_model(pixels[uncached])), strict=True))
        return concatenate_features(rows[index] for index in range(len(pixels)))

    @torch.no_grad()
    def _run_model(self, pixels: np.ndarray) -> Features:
        try:
            features = self.session(torch.from_numpy(pixels))
        except RuntimeError as error:
            if self.precision != "bf16" or isinstance(error, torch.OutOfMemoryError):
                raise
            raise DemurError(
                f"the model does not run in bfloat16; pass {format_option('precision', 'fp32')} ({error})"
            ) from error
        if not all(values.sum().isfinite() for values in features.values()):
            raise DemurError(NON_FINITE_ACTIVATIONS)
        return {name: values.cpu() for name, values in features.items()}


def _hash_images(pixels: np.ndarray) -> list[bytes]:
    return [hashlib.sha256(image.tobytes()).digest() for image in pixels]


def _split_rows(features: Features) -> Iterator[Features]:
    for row in zip(*(values.split(1) for values in features.values()), strict=True):
        yield dict(zip(features, row, strict=True))


class FeatureStore:
    """A `FeatureSource` on disk, filled by one pass over the image indices in `order`.

    Under `torchrun`, each process extracts and stores its own batches.
    """

    def __init__(
        self, runner: ExtractorRunner, images: DecodedImages, order: np.ndarray, labels: np.ndarray, description: str
    ) -> None:
        self.runner, self.images, self.order, self.labels = runner, images, order, labels
        self.session, self.device, self.precision_key = runner.session, runner.device, runner.precision_key
        self._positions, self._row_indices = np.full(len(images), -1), np.full(len(images), -1)
        self._positions[order] = np.arange(len(order))
        self._arrays: dict[str, DiskArray] = defaultdict(DiskArray)
        batches = list(iter_batches(order.tolist(), runner.batch_size))
        batches, row_count = batches[distributed.get_rank() :: distributed.get_world_size()], 0
        for batch in track_progress(batches, description, sum(map(len, batches)), len):
            self._store_batch(images.read_pixels(batch))
            self._row_indices[batch] = np.arange(row_count, row_count := row_count + len(batch))

    def _store_batch(self, pixels: np.ndarray) -> None:
        features, preprocessing = self.runner.extract(pixels), self.images.preprocessing
        features.pop("images", None)
        if has_pixel_check(preprocessing):
            features[PIXEL_STATISTICS] = compute_pixel_statistics(torch.from_numpy(pixels), preprocessing)
        max_row_bytes = max(pixels[0].nbytes, _MAX_STORED_BYTES / len(self.order))
        for name, values in features.items():
            if values[0].nbytes <= max_row_bytes or name == "pooled_features":
                for row in values.numpy():
                    self._arrays[name].append(row)

    def iter_batches(self, indices: np.ndarray, names: Collection[str]) -> Iterator[FeatureBatch]:
        """Yield the named features of this process's images among `indices`, recomputing any that are not stored."""
        local_indices = indices[self._row_indices[indices] >= 0]
        arrays = {name: self._arrays[name] for name in names if name in self._arrays}
        missing, row_bytes = set(names) - arrays.keys(), sum(array.row_bytes for array in arrays.values())
        batch_size = self.runner.batch_size if missing else min(_MAX_READ_IMAGES, 1 + _MAX_READ_BYTES // row_bytes)
        for batch in iter_batches(local_indices.tolist(), batch_size):
            rows = self._row_indices[batch]
            features = {name: torch.from_numpy(array.read_rows(rows)) for name, array in arrays.items()}
            if missing == {"images"}:
                features["images"] = self.session.prepare_inputs(torch.from_numpy(self.images.read_pixels(batch))).cpu()
            elif missing:
                features |= self.runner.extract(self.images.read_pixels(batch))
            yield FeatureBatch(features, torch.from_numpy(self.labels[batch]), torch.from_numpy(self._positions[batch]))

    def read_feature(self, indices: np.ndarray, name: str) -> torch.Tensor:
        """Return one feature of the images at `indices`, from all processes, with rows sorted as in `order`."""
        return map_features(self, indices, [name], dict)[name]

    def find_pixel_outliers(self, indices: np.ndarray, pixel_check: PixelCheck | None) -> np.ndarray:
        """Return the (N,) mask of the images at `indices` that fail `pixel_check`; all false if there is none."""
        if pixel_check is None:
            return np.zeros(len(indices), bool)
        return pixel_check(self.read_feature(indices, PIXEL_STATISTICS)).numpy()


def select_primary_detector(detector_set: DetectorSet) -> DetectorSet:
    """Return `detector_set` without the detectors that do not affect decisions."""
    return replace(detector_set, detectors=dict([list(detector_set.detectors.items())[PRIMARY_DETECTOR]]))


def can_rescore(detector_set: DetectorSet) -> bool:
    """Return whether the primary detector's score follows from the features that a memory stores."""
    return select_primary_detector(detector_set).required_features <= _MEMORY_FEATURES


def sample_features(
    store: FeatureStore, indices: np.ndarray, patients: np.ndarray, detector_set: DetectorSet
) -> FeatureSample:
    """Return the memory's sample of these images: the first `MAX_MEMORY_IMAGES` of the shuffled `indices`."""
    indices = indices[:MAX_MEMORY_IMAGES]
    if not len(indices):
        return FeatureSample.create_empty()
    return read_feature_sample(store, indices, encode_ids(patients[indices].tolist()), detector_set)


@torch.no_grad()
def read_feature_sample(
    store: FeatureStore, indices: np.ndarray, patient_ids: np.ndarray, detector_set: DetectorSet
) -> FeatureSample:
    """Return all that a memory stores of the N images at `indices`, which follow `store.order`."""
    names = store.runner.required_features & _MEMORY_FEATURES
    if has_pixel_check(store.images.preprocessing):
        names |= {PIXEL_STATISTICS}
    columns = map_features(store, indices, names, dict)
    del columns["positions"]
    if not can_rescore(detector_set):
        primary = replace(select_primary_detector(detector_set), exemplar_scorer=None)
        session = DetectorSession(primary, store.session, store.device)
        outputs = map_features(store, indices, primary.required_features, lambda batch: {"scores": session(batch)[0]})
        columns["detector_scores"] = outputs["scores"]
    labels = columns["labels"]
    return FeatureSample.from_columns(
        **columns,
        fitted_labels=labels.where(labels >= 0, columns["logits"].argmax(1) if "logits" in columns else 0),
        patients=torch.from_numpy(patient_ids),
        digests=get_pixel_digests(store.images, indices),
        precision_codes=torch.full_like(labels, MEMORY_PRECISIONS.index(store.precision_key)),
    )


def get_pixel_digests(images: DecodedImages, indices: np.ndarray) -> torch.Tensor:
    """Return (N,) int64 hashes that depend only on each image's pixels."""
    return torch.tensor([int.from_bytes(images.records[index].group_keys.digest[:7]) for index in indices])
