"""Inferring the input format, the layers to extract features from, the logits and the head of an ONNX graph."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from pydantic import BaseModel

from demur import stored_keys
from demur.errors import DemurError, describe_exception, format_list, format_option
from demur.io.preprocessing import InputForm
from demur.models.extractor import ModelRequest
from demur.models.features import HookPoint
from demur.models.torch.layout import HOOK_GROUPS, Shape, infer_hook_point, select_stages
from demur.utils.onnx_runtime import add_graph_outputs, create_onnx_session

type NamedArrays = dict[str, np.ndarray]

_WEIGHTED_OPS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_ACTIVATION_OPS = ("Relu", "LeakyRelu", "PRelu", "Clip", "Gelu", "HardSwish", "Elu", "Selu", "Mish", "Tanh")
_OUTPUT_ACTIVATION_OPS = ("Softmax", "LogSoftmax", "Sigmoid")
_RESHAPE_OPS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast")
_INPUT_DTYPES = ("float32", "float16", "float64", "uint8")
_MIN_RESIDUAL_BLOCKS = 3
_MAX_INPUT_CHANNELS = 4  # a longer axis is spatial


class InputSpec(BaseModel):
    """The name, dtype and axis order of the model's only input."""

    name: str
    dtype: str
    channels_last: bool

    model_config = stored_keys.ONNX_INPUT

    def build_feed(self, images: np.ndarray) -> NamedArrays:
        """Return the ONNX Runtime input feed for normalized (N, C, ...) `images`."""
        values = np.moveaxis(images, 1, -1) if self.channels_last else images
        return {self.name: np.ascontiguousarray(values.round() if self.dtype == "uint8" else values, self.dtype)}


class OnnxLayout(BaseModel):
    """The structure of an ONNX model. All names, including `HookPoint.module`, refer to values in the graph."""

    input_spec: InputSpec
    hook_points: dict[str, tuple[HookPoint, ...]]
    logits_name: str | None = None  # None for a backbone or a segmentation model
    features_name: str | None = None  # the input of a linear head, or else a backbone's output
    output_count: int = 0
    ends_in_sigmoid: bool = False

    model_config = stored_keys.ONNX_LAYOUT


class GraphInspector:
    """Validates the input of a serialized ONNX model, and infers its layout."""

    def __init__(self, graph: bytes) -> None:
        from onnx.helper import tensor_dtype_to_np_dtype  # imported late, so that torch models do not load onnx

        from demur.quantization.graph_editor import GraphEditor

        self.editor = GraphEditor(graph)
        self.producers = {name: node for node in self.editor.nodes for name in node.output}
        self.values: NamedArrays = {}  # every floating-point value for one random image; set by `infer_layout`
        inputs = [value for value in self.editor.model.graph.input if value.name not in self.editor.constants]
        if len(inputs) != 1:
            raise DemurError(f"the ONNX model has {len(inputs)} inputs; expected exactly one, for the images")
        tensor_type = inputs[0].type.tensor_type
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor_type.shape.dim)
        batch_size, *self.dims = shape or (None,)
        dtype = tensor_dtype_to_np_dtype(tensor_type.elem_type).name
        if len(self.dims) not in (3, 4) or dtype not in _INPUT_DTYPES or batch_size not in (None, 1):
            raise DemurError(
                f"the ONNX model's input is {dtype} of shape {shape}; expected float or uint8 images or volumes, "
                "with a batch size that is dynamic or 1"
            )
        first_fits, last_fits = (dim is not None and dim <= _MAX_INPUT_CHANNELS for dim in (shape[1], shape[-1]))
        self.input_spec = InputSpec(name=inputs[0].name, dtype=dtype, channels_last=last_fits and not first_fits)
        self.input_form: InputForm = "volume" if len(self.dims) == 4 else "image"

    def get_default_preprocessing(self) -> dict[str, Any]:
        """Return the `Preprocessing` fields that the input's shape and dtype imply."""
        channels, *size = (self.dims[-1], *self.dims[:-1]) if self.input_spec.channels_last else self.dims
        fields: dict[str, Any] = {"channels": channels or 3} | ({"size": tuple(size)} if all(size) else {})
        return fields | ({"mean": (0,), "std": (1 / 255,)} if self.input_spec.dtype == "uint8" else {})

    def infer_layout(self, input_shape: Shape, request: ModelRequest) -> tuple[OnnxLayout, NamedArrays]:
        """Return the layout for a channels-first `input_shape`, and the `weight` and `bias` of any linear head."""
        self.values = self._trace_values(input_shape)
        logits = None if request.is_backbone else self._find_logits(request)
        include_first = self.input_form == "volume" or not (logits or request.is_backbone)
        hook_points = self._select_hook_groups(input_shape[1:], request, include_first)
        layout = OnnxLayout(input_spec=self.input_spec, hook_points=hook_points)
        if not logits:
            layout.features_name = self._find_backbone_features()
            return layout, {}
        layout.logits_name, layout.ends_in_sigmoid = logits
        layout.output_count = self.values[layout.logits_name].size
        layout.features_name, head = self._find_linear_head(layout.logits_name)
        return layout, head

    def _trace_values(self, input_shape: Shape) -> NamedArrays:
        names = [name for name in self.producers if name]
        image = np.random.default_rng(0).uniform(0, 2, (1, *input_shape))
        try:
            graph = add_graph_outputs(self.editor.graph, sorted({*names} - self.editor.outputs))
            values = create_onnx_session(graph, 0, optimize=False).run(names, self.input_spec.build_feed(image))
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise DemurError(
                f"the ONNX model fails on an input of shape {input_shape}; check {format_option('size')} and "
                f"{format_option('channels')}: {describe_exception(error)}"
            ) from error
        return {name: value for name, value in zip(names, values, strict=True) if np.asarray(value).dtype.kind == "f"}

    def _compute_depths(self) -> dict[str, int]:
        """Return, for each value that depends on the pixels, the maximum number of weighted layers on a path to it."""
        depths = {self.input_spec.name: 0}
        for node in self.editor.nodes:
            if (input_depths := [depths[name] for name in node.input if name in depths]) and node.op_type != "Shape":
                depths |= dict.fromkeys(node.output, max(input_depths) + (node.op_type in _WEIGHTED_OPS))
        return depths

    def _select_hook_groups(
        self, input_size: Shape, request: ModelRequest, include_first: bool
    ) -> dict[str, tuple[HookPoint, ...]]:
        """Return the hook points in each of `HOOK_GROUPS`, preferring residual blocks, then activations."""
        depths = self._compute_depths()
        conv_grids = {value.shape[2:] for name, value in self.values.items() if self.producers[name].op_type == "Conv"}
        points = {
            name: replace(point, gram_orders=request.gram_orders)
            for name, value in self.values.items()
            if name in depths and (point := infer_hook_point(name, value.shape, input_size, conv_grids))
            if len(value) == 1
        }
        if request.layers:
            return dict.fromkeys(HOOK_GROUPS, _match_values(points, request.layers))
        op_types = {name: self.producers[name].op_type for name in points if math.prod(points[name].grid) > 1}
        activations = [name for name in op_types if op_types[name] in _ACTIVATION_OPS]
        weighted = [name for name in op_types if op_types[name] in _WEIGHTED_OPS]
        blocks = [self._get_activation_output(name) for name in op_types if self._is_residual_sum(name, depths)]
        layers = blocks if len(blocks) >= _MIN_RESIDUAL_BLOCKS else activations if len(activations) >= 2 else weighted
        if not layers:
            raise DemurError(f"the ONNX model has no recognized layer; name graph values in {format_option('layers')}")
        groups = {
            "stages": select_stages(layers, lambda name: points[name].channels, include_first),
            "activations": layers,
            "all": [name for name in op_types if op_types[name] == "Conv" or name in activations or name in layers],
        }
        return {group: tuple(points[name] for name in names) for group, names in groups.items()}

    def _is_residual_sum(self, name: str, depths: dict[str, int]) -> bool:
        node = self.producers[name]
        if node.op_type != "Add" or not all(operand in depths and operand in self.values for operand in node.input):
            return False
        left, right = node.input
        return depths[left] != depths[right] and self.values[left].shape == self.values[right].shape

    def _get_activation_output(self, name: str) -> str:
        """Return the output of the activation that is the only consumer of `name`, or else `name`."""
        consumer = self.editor.get_sole_consumer(name)
        return consumer.output[0] if consumer and consumer.op_type in _ACTIVATION_OPS else name

    def _list_vector_outputs(self) -> list[str]:
        names = [output.name for output in self.editor.model.graph.output if output.name in self.values]
        return [name for name in names if self.values[name].size == max(self.values[name].shape, default=1)]

    def _find_backbone_features(self) -> str | None:
        """Return the name of the widest vector output or, if a linear head computes it, of that head's input."""
        widest = max(self._list_vector_outputs(), key=lambda name: self.values[name].size, default=None)
        return widest and (self._find_linear_head(self._skip_output_activation(widest)[0])[0] or widest)

    def _find_logits(self, request: ModelRequest) -> tuple[str, bool] | None:
        """Return the name of the logits and whether a sigmoid follows them, or None for a segmentation model."""
        outputs, head_option = self._list_vector_outputs(), format_option("head", request.head)
        if request.head and request.head not in outputs:
            raise DemurError(f"{head_option} is not an output of the ONNX model; choose from {', '.join(outputs)}")
        same_width = [name for name in outputs if max(2, self.values[name].size) == max(2, request.class_count or 0)]
        candidates = [name for name in outputs if name == (request.head or "logits")] or same_width or outputs
        distinct_logits = dict(map(self._skip_output_activation, candidates))
        if len(distinct_logits) > 1:
            raise DemurError(
                f"the ONNX model has several outputs that could be its logits; name one with {format_option('head')}:"
                + format_list(candidates)
            )
        return next(iter(distinct_logits.items()), None)

    def _skip_output_activation(self, name: str) -> tuple[str, bool]:
        """Return the value that precedes any final softmax or sigmoid, and whether that activation is a sigmoid."""
        name = self._skip_reshapes(name)
        node = self.producers[name]
        if node.op_type in _OUTPUT_ACTIVATION_OPS:
            name = self._skip_reshapes(node.input[0])
        return name, node.op_type == "Sigmoid"

    def _skip_reshapes(self, name: str) -> str:
        while self.producers[name].op_type in _RESHAPE_OPS and self.producers[name].input[0] in self.producers:
            name = self.producers[name].input[0]
        return name

    def _find_linear_head(self, logits_name: str) -> tuple[str | None, NamedArrays]:
        """Return the input name and the parameters of the linear layer that reproduces the logits, or (None, {})."""
        node, constants, logits = self.producers[logits_name], self.editor.constants, self.values[logits_name].ravel()
        biases = [constants[name] for name in node.input[0 if node.op_type == "Add" else 2 :] if name in constants]
        if node.op_type == "Add":
            node = next((self.producers[name] for name in node.input if name in self.producers), node)
        if node.op_type not in _WEIGHTED_OPS or node.input[1] not in constants or node.input[0] not in self.values:
            return None, {}
        features, kernel = self.values[node.input[0]].ravel(), constants[node.input[1]]
        bias = biases[0].ravel() if biases else np.zeros_like(logits)
        for weight in (kernel.reshape(len(kernel), -1), kernel.reshape(len(kernel), -1).T):
            shapes_match = weight.shape == (len(logits), len(features)) and bias.shape == logits.shape
            if shapes_match and np.allclose(weight @ features + bias, logits, rtol=1e-3, atol=1e-4):
                return node.input[0], {"weight": weight.astype(np.float32), "bias": bias.astype(np.float32)}
        return None, {}


def _match_values(points: dict[str, HookPoint], patterns: Sequence[str]) -> tuple[HookPoint, ...]:
    """Return the hook points whose value names match any of the glob `patterns`."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in points):
            names = ", ".join(points)[:600]
            raise DemurError(f"{format_option('layers', pattern)} matches no value; the graph has {names}")
    return tuple(point for name, point in points.items() if any(fnmatchcase(name, pattern) for pattern in patterns))
