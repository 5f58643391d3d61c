"""Reuse between experiments: fingerprints that key saved results, and a cache of frozen backbones' features."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from demur.benchmarking.datasets import DatasetCatalog, list_auxiliary_datasets
from demur.benchmarking.protocol import Experiment
from demur.data.decoding import DiskArray
from demur.io.records import Item
from demur.models.extractor import Extractor, ExtractorCapabilities, ExtractorSession
from demur.models.features import Features
from demur.models.torch.architectures import load_pretrained_backbone, resolve_backbone_architecture
from demur.options import RuntimeKeywords
from demur.serialization.container import StoredFile
from demur.serialization.schema import compute_guard_id
from demur.training.train import build_training_options
from demur.utils.console import track_progress

FINGERPRINT_LENGTH = 12
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


class ExperimentFingerprinter:
    """Hashes every input of an experiment. Each file is read once, and counts by content, not by path or mtime."""

    def __init__(self, catalog: DatasetCatalog, runtime: RuntimeKeywords) -> None:
        self._hash_file, self._hash_pretrained_weights = cache(_hash_file), cache(_hash_pretrained_weights)
        self._hash_labeled = cache(lambda name: self._hash_items(name, catalog.load_labeled(name)))
        self._hash_unlabeled = cache(lambda name: self._hash_items(name, catalog.load_unlabeled(name)))
        # The source is hashed as well as the version, because a checkout changes under one version number.
        source_hashes = list(map(_hash_file, sorted(_PACKAGE_DIRECTORY.rglob("*.py"))))
        self._environment = [version("demur"), source_hashes, runtime.get("precision"), runtime.get("batch_size")]

    def compute_fingerprint(self, experiment: Experiment) -> str:
        """Return a hexadecimal digest of the experiment's settings, data and weights, and of demur itself."""
        task = experiment.task
        data_hashes = [self._hash_labeled(task.known), *map(self._hash_unlabeled, list_auxiliary_datasets(task))]
        inputs = [asdict(experiment), data_hashes, self._hash_weights(experiment), self._environment]
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:FINGERPRINT_LENGTH]

    def _hash_items(self, name: str, items: list[Item]) -> str:
        digest = hashlib.sha256()
        for item in track_progress(items, f"Checking {name}", len(items)):
            path, metadata = Path(item.name), (item.row, item.label, item.groups, item.split, dict(item.columns))
            digest.update(json.dumps([path.name, self._hash_file(path), metadata]).encode())
        return digest.hexdigest()

    def _hash_weights(self, experiment: Experiment) -> str | None:
        backbone, weights = experiment.backbone, experiment.options.get("weights")
        if build_training_options(backbone, weights, None, None).from_scratch:
            return None  # the seed determines random weights
        return self._hash_pretrained_weights(backbone) if weights is None else self._hash_file(Path(weights))


def _hash_file(path: Path) -> str | None:
    """Return the file's SHA-256, or None if it is unreadable, which the experiment itself reports."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _hash_pretrained_weights(backbone: str) -> str:
    model = load_pretrained_backbone(resolve_backbone_architecture(backbone), None)
    return compute_guard_id(StoredFile({}, {"model": model.state_dict()}))


class PooledFeatureCache:
    """Pooled features by extractor, precision and image, so that many guards share one forward pass per image."""

    def __init__(self) -> None:
        self.tables: dict[tuple[str, str], tuple[DiskArray, dict[bytes, int]]] = defaultdict(lambda: (DiskArray(), {}))
        self.quantized_extractors: dict[tuple[str, frozenset[str]], Extractor] = {}

    def wrap(self, extractor: Extractor) -> Extractor:
        """Return a proxy for `extractor` that reads and fills this cache."""
        return _CachingExtractor(extractor, self)


class _CachingExtractor(Extractor):
    """A proxy that is identified by, and saved as, the wrapped extractor's weights, settings and preprocessing."""

    def __init__(self, wrapped: Extractor, cache: PooledFeatureCache) -> None:
        self.wrapped, self.cache = wrapped, cache
        self.kind, self.preprocessing, self.int8_graph = wrapped.kind, wrapped.preprocessing, wrapped.int8_graph
        settings = wrapped.get_settings() | {"preprocessing": repr(wrapped.preprocessing)}
        self.digest = compute_guard_id(StoredFile(settings, {"model": wrapped.get_tensors()}))

    @property
    def capabilities(self) -> ExtractorCapabilities:
        return self.wrapped.capabilities

    def get_settings(self) -> dict[str, Any]:
        return self.wrapped.get_settings()

    def get_tensors(self) -> dict[str, Tensor]:
        return self.wrapped.get_tensors()

    def quantize(self, required_features: Collection[str]) -> Extractor:
        key = self.digest, frozenset(required_features)
        if key not in self.cache.quantized_extractors:
            self.cache.quantized_extractors[key] = self.cache.wrap(self.wrapped.quantize(required_features))
        return self.cache.quantized_extractors[key]

    def create_session(
        self, required_features: Collection[str], device: torch.device, precision: str
    ) -> ExtractorSession:
        session = self.wrapped.create_session(required_features, device, precision)
        if set(required_features) != {"pooled_features"}:
            return session
        return _CachingSession(session, *self.cache.tables[self.digest, precision], device)


class _CachingSession(ExtractorSession):
    """Runs `session` only on images whose SHA-256 is not yet in `row_indices`, and appends their features to `rows`."""

    def __init__(
        self, session: ExtractorSession, rows: DiskArray, row_indices: dict[bytes, int], device: torch.device
    ) -> None:
        super().__init__()
        self.session, self.rows, self.row_indices, self.device = session, rows, row_indices, device

    def forward(self, batch: Tensor) -> Features:
        digests = [hashlib.sha256(image.tobytes()).digest() for image in batch.numpy()]
        if misses := [index for index, digest in enumerate(digests) if digest not in self.row_indices]:
            for index, row in zip(misses, self.session(batch[misses])["pooled_features"].cpu().numpy(), strict=True):
                self.row_indices[digests[index]] = len(self.rows)
                self.rows.append(row)
        features = self.rows.read_rows(self.row_indices[digest] for digest in digests)
        return {"pooled_features": torch.from_numpy(features).to(self.device)}
