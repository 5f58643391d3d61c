"""The extractor for torch models, and the hooks that extract features from a user's own forward passes."""

import copy
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from demur.errors import DemurError, describe_exception, format_command, format_list, format_option
from demur.io.preprocessing import InputForm, Preprocessing
from demur.models.extractor import (
    ExtractorCapabilities,
    ExtractorSession,
    LinearHead,
    ModelRequest,
    ModelSource,
    StoredModel,
)
from demur.models.features import Features
from demur.models.torch import architectures, user_model
from demur.models.torch.architectures import Architecture
from demur.models.torch.checkpoints import list_weight_differences, load_weights
from demur.models.torch.layout import ModelLayout, get_layer_channels, infer_layout
from demur.models.torch.modules import GodinHead, copy_linear_head, has_3d_convolutions
from demur.models.torch.onnx_export import Int8Session, build_int8_graph
from demur.models.torch.reference_outputs import ReferenceOutputs, compute_reference_outputs
from demur.models.torch.session import FeatureHooks, HookOutputs, TorchSession, filter_layer_features
from demur.utils import distributed
from demur.utils.console import TextTable

# The last third of a frozen DINOv2 does not improve the detection of novel classes, so it is not run.
_DINOV2_DEPTH_FRACTION = 2 / 3

type BatchCallback = Callable[[Tensor, Features, torch.dtype], None]
"""Receives the (N, C, ...) input of a forward pass, its features, and the dtype in which the model ran."""


class _StoredSettings(BaseModel, extra="forbid"):
    architecture: Architecture
    layout: ModelLayout
    views: bool  # the stored key of TorchExtractor.uses_tta
    reference_outputs: ReferenceOutputs | None = None


@dataclass(frozen=True, eq=False)
class TorchExtractor(ModelSource):
    """A torch model as a feature extractor."""

    network: nn.Module | StoredModel  # a StoredModel is built on the first access to `model`
    architecture: Architecture
    preprocessing: Preprocessing
    layout: ModelLayout
    uses_tta: bool = False  # average the pooled features over three test-time augmentation views
    int8_graph: bytes | None = field(default=None, repr=False)
    reference_outputs: ReferenceOutputs | None = field(default=None, repr=False)  # only of a user's architecture

    kind = "network"

    @cached_property
    def model(self) -> nn.Module:
        """The model in float32 on the CPU."""
        if isinstance(self.network, nn.Module):
            return self.network
        return _build_stored_model(self.network, self.architecture, self.layout)

    @classmethod
    def supports(cls, model: Any) -> bool:
        return True

    @classmethod
    def get_input_form(cls, model: Any) -> InputForm:
        return "volume" if user_model.is_volumetric_model(model) else "image"

    @classmethod
    def open(cls, request: ModelRequest) -> Self:
        if request.is_backbone:
            architecture, preprocessing = cls.resolve_backbone(request)
            if architecture.library == "demur" and request.weights is None:
                advice = f"use {format_command('train')}, or pass {format_option('weights')}"
                raise DemurError(f"{request.model} has no pretrained weights: {advice}")
            model = architectures.load_pretrained_backbone(architecture, request.weights)
        elif hub_architecture := architectures.resolve_hub_architecture(request.model, is_classifier=True):
            architecture, preprocessing = _resolve_preprocessing(hub_architecture, request)
            model = architectures.load_hub_classifier(architecture, request.weights)
        else:
            size = request.image_options.parse_size()
            model, architecture = user_model.load_user_model(request.model, request.weights, size)
            # A volumetric model does not necessarily contain a 3-D convolution.
            form: InputForm = "volume" if has_3d_convolutions(model) or request.form == "volume" else "image"
            defaults = user_model.infer_user_model_preprocessing(model, architecture)
            preprocessing = request.build_preprocessing(defaults, form)
        extractor = cls(model, architecture, preprocessing, _trace_layout(model, architecture, preprocessing, request))
        if architecture.library != "user":
            return extractor
        return extractor._record_reference_outputs(request.get_input_shape(preprocessing))

    def _create_reference_session(self) -> ExtractorSession:
        names = ["pooled_features", "logits"] if self.layout.output_count else ["pooled_features"]
        return self.create_session(names, torch.device("cpu"), "fp32")

    def _record_reference_outputs(self, input_shape: tuple[int, ...]) -> Self:
        """Return a copy with the model's reference outputs, or with none if they are random or not finite."""
        session = self._create_reference_session()
        outputs, repeated = (compute_reference_outputs(session, input_shape, seed) for seed in range(2))
        return replace(self, reference_outputs=None if outputs.find_difference(repeated) else outputs)

    def _verify_outputs(self, expected: ReferenceOutputs | None, path: str) -> None:
        """Raise DemurError unless the model, which has the stored weights, computes what it did during fitting."""
        if expected is None:
            return
        prefix = f"the model's architecture differs from the one that {path} was fitted on ({self.architecture.name})"
        try:
            actual = compute_reference_outputs(self._create_reference_session(), expected.input_shape)
        except Exception as error:  # user code can raise anything
            raise DemurError(f"{prefix}: {type(error).__name__}: {describe_exception(error)}") from error
        if name := expected.find_difference(actual):
            raise DemurError(f"{prefix}: with the same weights, it gives other {name} for a fixed input")

    @staticmethod
    def resolve_backbone(request: ModelRequest) -> tuple[Architecture, Preprocessing]:
        """Return the requested backbone's architecture and preprocessing, without building the model."""
        return _resolve_preprocessing(architectures.resolve_backbone_architecture(request.model), request)

    @classmethod
    def build_for_training(cls, request: ModelRequest, class_count: int, has_godin_head: bool) -> Self:
        """Return the requested backbone with a new linear or G-ODIN head for `class_count` classes."""
        architecture, preprocessing = cls.resolve_backbone(request)
        if architecture.library == "transformers":
            advice = f"use a timm backbone, or {format_command('fit')} to keep this one frozen"
            raise DemurError(f"{format_command('train')} does not support transformers models; {advice}")
        architecture = replace(architecture, output_count=class_count, has_godin_head=has_godin_head)
        model = architectures.load_pretrained_backbone(architecture, request.weights)
        layout = _trace_layout(model, architecture, preprocessing, request)
        if layout.head_name is None or not layout.has_linear_head:
            raise DemurError(f"training requires a single linear layer as the head, which {architecture.name} lacks")
        if has_godin_head:
            head = model.get_submodule(layout.head_name)
            if not isinstance(head, nn.Linear):
                raise DemurError(f"G-ODIN requires a linear head, but the head of {architecture.name} is a convolution")
            model.set_submodule(layout.head_name, GodinHead(head.in_features, head.out_features))
        return cls(model, architecture, preprocessing, layout)

    @classmethod
    def restore(cls, stored: StoredModel, model: Any) -> Self:
        settings = _StoredSettings(**stored.settings)
        architecture, layout = settings.architecture, settings.layout
        network: nn.Module | StoredModel
        if architecture.library == "user" or isinstance(model, nn.Module):
            network = user_model.restore_user_model(model, architecture, layout.head_name, stored)
        else:  # building takes seconds, mostly to import timm, and a guard with an int8 graph rarely needs it
            network = stored if stored.int8_graph else _build_stored_model(stored, architecture, layout)
        extractor = cls(
            network,
            architecture,
            stored.preprocessing,
            layout,
            settings.views,
            stored.int8_graph,
            settings.reference_outputs,
        )
        if architecture.library != "user" and isinstance(model, nn.Module):  # the named architecture is the reference
            named = replace(extractor, network=stored)
            input_shape = stored.preprocessing.channels, *stored.preprocessing.size
            extractor._verify_outputs(named._record_reference_outputs(input_shape).reference_outputs, stored.path)
        extractor._verify_outputs(settings.reference_outputs, stored.path)
        return extractor

    def with_transform_input(self, transform_input: bool) -> Self:
        """Return a copy of this Inception v3 or GoogLeNet extractor with `transform_input` set."""
        model: Any = copy.copy(self.model)  # a shallow copy shares the layers
        model.transform_input = transform_input
        architecture = replace(self.architecture, transform_input=transform_input)
        extractor, outputs = replace(self, network=model, architecture=architecture), self.reference_outputs
        return extractor._record_reference_outputs(outputs.input_shape) if outputs else extractor

    @property
    def capabilities(self) -> ExtractorCapabilities:
        layout, architecture = self.layout, self.architecture
        is_backbone = architecture.library != "user" and not architecture.output_count
        has_features = layout.output_count > 0 if is_backbone else layout.head_name is not None
        is_available = {"images": True, "features": has_features, "head_cosines": architecture.has_godin_head}
        return ExtractorCapabilities(
            get_layer_channels(layout.hook_points),
            layout.output_count,
            frozenset(name for name in is_available if is_available[name]),
            has_independent_outputs=layout.output_activation == "sigmoid" and layout.output_count > 1,
            has_gradients=self.preprocessing.is_image,
            class_names=architecture.class_names,
            problem_type=getattr(getattr(self.network, "config", None), "problem_type", None),
        )

    def create_session(
        self, required_features: Collection[str], device: torch.device, precision: str
    ) -> ExtractorSession:
        if precision == "int8" and self.int8_graph:
            create_float32_session = partial(self.create_session, required_features, device, "fp32")
            return Int8Session(self.int8_graph, self.preprocessing, create_float32_session)
        return TorchSession(
            self.model, self.layout, self.preprocessing, self.uses_tta, required_features, device, precision
        )

    def quantize(self, required_features: Collection[str]) -> Self:
        session = self.create_session(required_features, torch.device("cpu"), "fp32")
        graph = build_int8_graph(session, self.preprocessing)
        # Every process uses the graph of rank 0, because machines can differ in the last bit.
        return replace(self, int8_graph=distributed.gather_objects(graph)[0])

    def get_linear_head(self) -> LinearHead | None:
        if self.layout.head_name is None or not self.layout.has_linear_head or self.architecture.has_godin_head:
            return None
        return copy_linear_head(self.model.get_submodule(self.layout.head_name))

    def get_settings(self) -> dict[str, Any]:
        architecture = replace(self.architecture, origin="")
        settings = _StoredSettings(
            architecture=architecture, layout=self.layout, views=self.uses_tta, reference_outputs=self.reference_outputs
        )
        return settings.model_dump(by_alias=True, exclude=None if self.reference_outputs else {"reference_outputs"})

    def get_tensors(self) -> dict[str, Tensor]:
        return self.network.state_dict() if isinstance(self.network, nn.Module) else dict(self.network.tensors)

    @classmethod
    def format_summary(cls, settings: Mapping[str, Any]) -> TextTable:
        transform_input = settings["architecture"].get("transform_input")
        suffix = "" if transform_input is None else f", {'with' if transform_input else 'without'} transform_input"
        return [
            ["Model", "{name} ({library})".format(**settings["architecture"]) + suffix],
            ["Layers", ", ".join(point["module"] for point in settings["layout"]["taps"]["stages"])],
        ]


def _resolve_preprocessing(architecture: Architecture, request: ModelRequest) -> tuple[Architecture, Preprocessing]:
    """Apply the user's image options to the defaults, and give `architecture` the resulting size and channels."""
    is_explicit = {"size", "mean", "std"}.issubset(request.image_options.get_explicit_keywords())
    skips_processor = is_explicit and architecture.library == "transformers"
    preprocessing = request.build_preprocessing({} if skips_processor else architecture.get_default_preprocessing())
    return replace(architecture, size=preprocessing.size, channels=preprocessing.channels), preprocessing


def _trace_layout(
    model: nn.Module, architecture: Architecture, preprocessing: Preprocessing, request: ModelRequest
) -> ModelLayout:
    """Put `model` in evaluation mode, and return its layout."""
    # Truncation was measured only for frozen DINOv2 itself, not for Hub models that share its architecture.
    is_frozen_dinov2 = "dinov2" in architecture.name and not (architecture.output_count or architecture.config)
    depth_fraction = _DINOV2_DEPTH_FRACTION if request.is_backbone and is_frozen_dinov2 else 1
    shape = request.get_input_shape(preprocessing)
    return infer_layout(
        model.eval(), shape, request.layers, request.head, request.gram_orders, request.class_count, depth_fraction
    )


def _build_stored_model(stored: StoredModel, architecture: Architecture, layout: ModelLayout) -> nn.Module:
    with torch.random.fork_rng([]), torch.inference_mode(False):
        model = architecture.build_model()
        if architecture.has_godin_head and layout.head_name:
            class_count, feature_count = stored.tensors[f"{layout.head_name}.weight"].shape
            model.set_submodule(layout.head_name, GodinHead(feature_count, class_count))
        load_weights(model, stored.tensors, stored.path)
    return model.eval()


@contextmanager
def attach_hooks(
    extractor: TorchExtractor, model: nn.Module, required_features: Collection[str], callback: BatchCallback
) -> Iterator[None]:
    """Call `callback` after every forward pass of the user's `model` in the block. The model's output is unchanged."""
    model = _validate_watched_model(extractor, model)
    hooks, thread_state = FeatureHooks(model, extractor.layout, required_features), threading.local()
    layer_features = filter_layer_features(required_features)

    def start_batch(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module.training:
            raise DemurError("the model is in training mode, which changes its features; call model.eval()")
        images = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        if mismatch := extractor.preprocessing.describe_shape_mismatch((*images.shape[2:], *images.shape[1:2])):
            raise DemurError(f"the model's input shape does not match the guard's preprocessing: {mismatch}")
        thread_state.images = images.detach().as_subclass(Tensor).clone()  # the first layer may operate in place
        thread_state.outputs = HookOutputs(layer_features, detach=True)

    def finish_batch(module: nn.Module, args: Any, result: Any) -> None:
        images, outputs, thread_state.outputs = thread_state.images, thread_state.outputs, None
        if any(len(outputs.by_layer[name]) != len(hooks.points[name]) for name in layer_features):
            raise DemurError("this forward pass did not run every layer that the guard extracts features from")
        device_type = images.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else images.dtype
        with torch.no_grad(), torch.autocast(device_type, enabled=False):
            features = outputs.concatenate_layers()
            if "logits" in required_features:
                features |= hooks.to(images.device).compute_head_outputs(result, features)
        # The caller may modify the result in place before the batch is scored.
        features = {name: values.detach().as_subclass(Tensor).clone() for name, values in features.items()}
        callback(images, features | {"images": images.float()}, dtype)

    with ExitStack() as handles:
        handles.enter_context(model.register_forward_pre_hook(start_batch, with_kwargs=True))
        handles.enter_context(model.register_forward_hook(finish_batch))
        for handle in hooks.register(model, lambda: getattr(thread_state, "outputs", None)):
            handles.enter_context(handle)
        yield


def _validate_watched_model(extractor: TorchExtractor, model: nn.Module) -> nn.Module:
    """Return `model` without its wrappers, after verifying that it supports hooks and has the guard's weights."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise DemurError(f"watch requires the torch.nn.Module that the guard was fitted on, got {type(model).__name__}")
    if hasattr(model, "_orig_mod") or (isinstance(model, nn.DataParallel) and len(model.device_ids) > 1):
        raise DemurError("watch cannot hook the layers of a compiled model, or of DataParallel on several GPUs")
    if extractor.uses_tta:
        raise DemurError("watch observes one forward pass, but this guard averages three augmented views of each image")
    model = user_model.unwrap_module(model)
    if differences := list_weight_differences(model, extractor.get_tensors()):
        raise DemurError(f"the model's weights differ from those stored in the guard:{format_list(differences, 5)}")
    return model
