"""The extractor for a user's ONNX file, which runs in ONNX Runtime."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from demur.errors import DemurError, describe_exception, format_option
from demur.io.preprocessing import InputForm, Preprocessing
from demur.models.extractor import (
    ExtractorCapabilities,
    ExtractorSession,
    LinearHead,
    ModelRequest,
    ModelSource,
    Normalizer,
    StoredModel,
)
from demur.models.features import LAYER_FEATURES, Features
from demur.models.onnx.layout import GraphInspector, OnnxLayout
from demur.models.torch.layout import get_layer_channels
from demur.models.torch.modules import build_linear_head, expand_binary_logit
from demur.utils.console import TextTable
from demur.utils.onnx_runtime import OnnxRunner, add_graph_outputs


@dataclass(frozen=True, eq=False)
class OnnxExtractor(ModelSource):
    """An ONNX model as a feature extractor. The guard file stores the entire serialized `model`."""

    model: bytes = field(repr=False)
    preprocessing: Preprocessing
    layout: OnnxLayout
    head_tensors: Mapping[str, Tensor]  # the weight and bias of a linear head; empty if there is none

    kind = "onnx"

    @classmethod
    def supports(cls, model: Any) -> bool:
        return isinstance(model, str | os.PathLike) and os.fspath(model).lower().endswith(".onnx")

    @classmethod
    def get_input_form(cls, model: Any) -> InputForm:
        return GraphInspector(_read_model(Path(model))).input_form

    @classmethod
    def open(cls, request: ModelRequest) -> Self:
        if request.weights is not None:
            raise DemurError(f"an ONNX model includes its weights; omit {format_option('weights')}")
        inspector = GraphInspector(model := _read_model(Path(request.model)))
        preprocessing = request.build_preprocessing(inspector.get_default_preprocessing(), inspector.input_form)
        layout, head = inspector.infer_layout(request.get_input_shape(preprocessing), request)
        return cls(model, preprocessing, layout, {name: torch.tensor(values) for name, values in head.items()})

    @classmethod
    def restore(cls, stored: StoredModel, model: Any) -> Self:
        head = {name: values for name, values in stored.tensors.items() if name != "file"}
        return cls(stored.tensors["file"].numpy().tobytes(), stored.preprocessing, OnnxLayout(**stored.settings), head)

    @property
    def capabilities(self) -> ExtractorCapabilities:
        return ExtractorCapabilities(
            get_layer_channels(self.layout.hook_points),
            self.layout.output_count,
            frozenset(["features"] if self.layout.features_name else []),
            has_independent_outputs=self.layout.ends_in_sigmoid and self.layout.output_count > 1,
        )

    def create_session(
        self, required_features: Collection[str], device: torch.device, precision: str
    ) -> ExtractorSession:
        return _OnnxSession(self, required_features, device)

    def get_linear_head(self) -> LinearHead | None:
        return build_linear_head(**self.head_tensors) if self.head_tensors else None

    def get_settings(self) -> dict[str, Any]:
        return self.layout.model_dump(by_alias=True)

    def get_tensors(self) -> dict[str, Tensor]:
        return {"file": torch.from_numpy(np.frombuffer(self.model, np.uint8).copy()), **self.head_tensors}

    @classmethod
    def format_summary(cls, settings: Mapping[str, Any]) -> TextTable:
        layers = ", ".join(point["module"] for point in settings["taps"]["stages"])
        return [["Model", "an ONNX file"], ["Layers", layers]]


def _read_model(path: Path) -> bytes:
    """Return the model with its external data inlined and without exporter metadata, which can contain user paths."""
    import onnx

    if not path.is_file():
        raise DemurError(f"there is no file {path}")
    try:
        model = onnx.load(path, format="protobuf")
        messages: list[Any] = [model, model.graph, *model.graph.node, *model.graph.value_info]
        for message in messages:
            message.ClearField("doc_string")
            message.ClearField("metadata_props")
        serialized = bytes(model.SerializeToString())
    except Exception as error:  # protobuf and onnx have no common exception base class
        raise DemurError(f"{path} is not a valid ONNX model of under 2 GB: {describe_exception(error)}") from error
    if not model.graph.node:
        raise DemurError(f"{path} is not a valid ONNX model: its graph has no nodes")
    return serialized


class _OnnxSession(ExtractorSession):
    """Runs the model on the CPU in its own precision, and reduces its intermediate outputs to features with torch."""

    def __init__(self, extractor: OnnxExtractor, required_features: Collection[str], device: torch.device) -> None:
        super().__init__()
        self.layout, self.device, self.normalizer = extractor.layout, device, Normalizer(extractor.preprocessing)
        groups = {name: feature.hook_group for name, feature in LAYER_FEATURES.items() if name in required_features}
        self.points = {name: self.layout.hook_points[group] for name, group in groups.items()}
        self.head_values = {
            name: value_name
            for name, value_name in (("logits", self.layout.logits_name), ("features", self.layout.features_name))
            if value_name and (name in required_features or "logits" in required_features)
        }
        value_names = {point.module for points in self.points.values() for point in points}
        graph = add_graph_outputs(extractor.model, sorted(value_names.union(self.head_values.values())))
        self.runner = OnnxRunner(graph, torch.get_num_threads(), keys={})

    def forward(self, batch: Tensor) -> Features:
        # One image per thread at a time bounds the memory that feature maps occupy.
        chunks = [self._extract_features(images) for images in self.normalizer(batch).split(self.runner.thread_count)]
        return {name: torch.cat([chunk[name] for chunk in chunks]).to(self.device) for name in chunks[0]}

    def _extract_features(self, images: Tensor) -> Features:
        try:
            values = self.runner(self.layout.input_spec.build_feed(images.numpy()))
        except Exception as error:  # callers handle the RuntimeError that a torch model would raise
            raise RuntimeError(f"the ONNX model fails: {describe_exception(error)}") from error
        features = {
            name: torch.from_numpy(values[value_name]).float().reshape(len(images), -1)
            for name, value_name in self.head_values.items()
        }
        if self.layout.output_count == 1 and "logits" in features:
            features["logits"] = expand_binary_logit(features["logits"], 1)
        for name, points in self.points.items():
            layers = [LAYER_FEATURES[name].compute(torch.from_numpy(values[point.module]), point) for point in points]
            features[name] = torch.cat(layers, -1)
        return features
