"""The interface between models and detectors: an extractor maps a batch of images to named features."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from demur.data.image_options import ImageOptions
from demur.errors import DemurError, format_option
from demur.io.preprocessing import FORM_DESCRIPTIONS, InputForm, Preprocessing
from demur.io.records import PreprocessedInput, get_input_form
from demur.models.features import GRAM_ORDERS, Features
from demur.options import FilePath
from demur.utils.console import TextTable


class Int8UnsupportedError(DemurError):
    """The model or a detector rules out int8 by design, as opposed to a failure of export or quantization."""


@dataclass(frozen=True)
class ModelRequest:
    """The user's choice of `model`: a backbone, which only provides features, or their own classifier.

    `example` is the source of the first input, which distinguishes images from preprocessed tensors.
    `class_count` is the apparent number of classes in the data, if it is known in advance.
    """

    model: Any
    is_backbone: bool
    weights: FilePath | None = None
    image_options: ImageOptions = field(default_factory=ImageOptions)
    example: object = None
    layers: tuple[str, ...] = ()
    head: str | None = None
    gram_orders: int = GRAM_ORDERS
    class_count: int | None = None

    @property
    def form(self) -> InputForm:
        return get_input_form(self.example)

    def build_preprocessing(self, defaults: Mapping[str, Any], form: InputForm = "image") -> Preprocessing:
        """Return the user's options applied over the `defaults` of a model whose input has this `form`."""
        if self.form != form:
            raise DemurError(f"the model needs {FORM_DESCRIPTIONS[form]}; the data has {FORM_DESCRIPTIONS[self.form]}")
        if not isinstance(self.example, PreprocessedInput) or form == "image":
            return self.image_options.build_preprocessing(defaults, self.example)
        if keywords := self.image_options.get_explicit_keywords():
            raise DemurError(f"{format_option(keywords[0])} applies only to images; {form}s reach the model unchanged")
        return Preprocessing.create_passthrough(form, self.example.values.shape[-1])

    def get_input_shape(self, preprocessing: Preprocessing) -> tuple[int, ...]:
        """Return the shape of one input: (C, H, W), or (C, D, H, W) for a volume."""
        if isinstance(self.example, PreprocessedInput) and preprocessing.form == "volume":
            return preprocessing.channels, *self.example.values.shape[:-1]
        return preprocessing.channels, *preprocessing.size


@dataclass(frozen=True)
class StoredModel:
    """An extractor as stored in the guard file at `path`."""

    path: str
    preprocessing: Preprocessing
    settings: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    int8_graph: bytes | None = None


class LinearHead(NamedTuple):
    """The (classes, D) weight and (classes,) bias that map final features to logits."""

    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class ExtractorCapabilities:
    """The features that an extractor can compute, as named in `demur.models.features`.

    `layer_channels` has the channel counts for each feature of intermediate layers, and must have `pooled_features`.
    `output_count` is the number of logits, if any, and `class_names` are those published with the model.
    `problem_type` is that of a Hugging Face configuration, if the model has one.
    """

    layer_channels: Mapping[str, tuple[int, ...]]
    output_count: int = 0
    other_features: frozenset[str] = frozenset()
    has_independent_outputs: bool = False
    has_gradients: bool = False
    class_names: tuple[str, ...] = ()
    problem_type: str | None = None


class Normalizer(nn.Module):
    """Converts (N, H, W, C) uint8 pixels to channels-last (N, C, H, W) model input. Floats are only permuted."""

    gain: Tensor
    offset: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        mean, std = (torch.tensor(values).view(1, -1, 1, 1) for values in (preprocessing.mean, preprocessing.std))
        self.register_buffer("gain", 1 / (255 * std))
        self.register_buffer("offset", -mean / std)

    def normalize(self, pixel_values: Tensor) -> Tensor:
        """Return the model input for (N, C, H, W) float pixel values from 0 to 255."""
        return torch.addcmul(self.offset, pixel_values, self.gain)

    def invert(self, images: Tensor) -> Tensor:
        return (images - self.offset) / self.gain

    def forward(self, pixels: Tensor) -> Tensor:
        if self.gain.is_cuda and not pixels.is_cuda:
            pixels = pixels.pin_memory().to(self.gain.device, non_blocking=True)
        images = pixels.permute(0, pixels.ndim - 1, *range(1, pixels.ndim - 1))
        return images if images.is_floating_point() else self.normalize(images.float())


class ExtractorSession(nn.Module):
    """An extractor loaded on one device. It is not thread-safe. Without gradients, only `forward` is required."""

    def forward(self, batch: Tensor) -> Features:
        """Return the session's float32 features for an (N, H, W, C) batch from the reader."""
        raise NotImplementedError

    def prepare_inputs(self, batch: Tensor) -> Tensor:
        """Return the model's normalized input, which is also the feature `images`."""
        raise NotImplementedError

    def forward_inputs(self, images: Tensor, required_features: Collection[str] | None = None) -> Features:
        """Return all features, or only `required_features`, of normalized input, with gradients if it requires them."""
        raise NotImplementedError

    def get_pixel_range(self) -> Tensor:
        """Return each channel's distance from black to white, in the units of the normalized input."""
        raise NotImplementedError

    def compute_layer_means(self, images: Tensor, layer_index: int) -> Tensor:
        """Return one layer's (N, C) part of the feature `means`."""
        raise NotImplementedError

    def compute_saliency(
        self, batch: Tensor, required_features: Collection[str], score_function: Callable[[Features], Tensor]
    ) -> np.ndarray:
        """Return (N, H, W) maps from 0 to 1 of each pixel's contribution to a score of `required_features`."""
        raise NotImplementedError


class Extractor(ABC):
    """An immutable feature extractor on the CPU. `kind` identifies its class in a guard file."""

    kind: str
    preprocessing: Preprocessing
    int8_graph: bytes | None = None

    @property
    @abstractmethod
    def capabilities(self) -> ExtractorCapabilities: ...

    @abstractmethod
    def create_session(
        self, required_features: Collection[str], device: torch.device, precision: str
    ) -> ExtractorSession:
        """Return a session that computes `required_features` in `fp32`, `bf16` or, with an `int8_graph`, `int8`."""

    def quantize(self, required_features: Collection[str]) -> "Extractor":
        """Return a copy with an `int8_graph` that computes `required_features`."""
        raise Int8UnsupportedError(f"only torch networks can be quantized, and its kind is {self.kind!r}")

    def get_linear_head(self) -> LinearHead | None:
        """Return a copy of the model's head, if its logits are a linear function of its final features."""
        return None

    def get_settings(self) -> dict[str, Any]:
        """Return the JSON values for the guard file, which `demur info --json` prints."""
        return {}

    def get_tensors(self) -> dict[str, Tensor]:
        return {}


class ModelSource(Extractor):
    """An extractor that can be opened from the user's options and restored from a guard file."""

    @classmethod
    @abstractmethod
    def supports(cls, model: Any) -> bool:
        """Return whether this class handles the value of `model` or `backbone`."""

    @classmethod
    def get_input_form(cls, model: Any) -> InputForm:
        """Return the form of the model's input, which determines how a Dataset's tensors are read."""
        return "image"

    @classmethod
    @abstractmethod
    def open(cls, request: ModelRequest) -> Self: ...

    @classmethod
    @abstractmethod
    def restore(cls, stored: StoredModel, model: Any) -> Self:
        """Rebuild an extractor from its settings and tensors. `model` is the argument of `load`, or None."""

    @classmethod
    def format_summary(cls, settings: Mapping[str, Any]) -> TextTable:
        """Return the rows that describe the model in `demur info` and the report."""
        return [["Model", cls.kind]]
