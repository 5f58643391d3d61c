"""The registry of model sources, and the simplest of them: precomputed embeddings."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from pydantic import BaseModel

from demur.errors import DemurError
from demur.io.preprocessing import Preprocessing
from demur.models.extractor import (
    Extractor,
    ExtractorCapabilities,
    ExtractorSession,
    ModelRequest,
    ModelSource,
    StoredModel,
)
from demur.models.features import Features
from demur.models.onnx.extractor import OnnxExtractor
from demur.models.torch.extractor import TorchExtractor
from demur.utils.console import TextTable

EMBEDDINGS = "embeddings"  # the value of `model` when the data are embeddings


class _EmbeddingSettings(BaseModel, extra="forbid"):
    """There are no settings, so any stored key is rejected."""


class _EmbeddingSession(ExtractorSession):
    def __init__(self, required_features: Collection[str], device: torch.device) -> None:
        super().__init__()
        self.has_final_features, self.device = "features" in required_features, device

    def forward(self, batch: torch.Tensor) -> Features:
        vectors = batch.to(self.device)
        return {"pooled_features": vectors[:, None]} | ({"features": vectors} if self.has_final_features else {})


@dataclass(frozen=True, eq=False)
class EmbeddingExtractor(ModelSource):
    """Treats each of the user's vectors both as the pooled features of one layer and as the final features."""

    preprocessing: Preprocessing

    kind = EMBEDDINGS

    @classmethod
    def supports(cls, model: Any) -> bool:
        return isinstance(model, str) and model == EMBEDDINGS

    @classmethod
    def open(cls, request: ModelRequest) -> Self:
        return cls(request.build_preprocessing({}, "vector"))

    @classmethod
    def restore(cls, stored: StoredModel, model: Any) -> Self:
        _EmbeddingSettings(**stored.settings)
        return cls(stored.preprocessing)

    @property
    def capabilities(self) -> ExtractorCapabilities:
        layer_channels = {"pooled_features": (self.preprocessing.channels,)}
        return ExtractorCapabilities(layer_channels, other_features=frozenset(["features"]))

    def create_session(
        self, required_features: Collection[str], device: torch.device, precision: str
    ) -> ExtractorSession:
        return _EmbeddingSession(required_features, device)

    @classmethod
    def format_summary(cls, settings: Mapping[str, Any]) -> TextTable:
        return [["Model", "yours, which gives the embeddings"]]


# The first source that supports a model is used. TorchExtractor supports any, so it comes last.
SOURCES: list[type[ModelSource]] = [EmbeddingExtractor, OnnxExtractor, TorchExtractor]


def find_source(model: object) -> type[ModelSource]:
    return next(source for source in SOURCES if source.supports(model))


def open_extractor(request: ModelRequest) -> Extractor:
    return find_source(request.model).open(request)


def get_source(kind: str) -> type[ModelSource]:
    """Return the source that a guard file identifies as `kind`."""
    for source in SOURCES:
        if source.kind == kind:
            return source
    raise DemurError(f"the guard's extractor is of the kind {kind!r}, which this demur lacks; upgrade demur")
