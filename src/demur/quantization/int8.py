"""Int8 quantization with SmoothQuant and bias correction: dynamic for linear layers, static for convolutions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from demur.quantization.graph_editor import ChannelStatistics, GraphEditor

# Without VNNI, x86 sums the products of two adjacent weights in 16 bits, with saturation. For activations up to 255
# that is exact if the two weights sum to at most 128, so every processor gets the same result. Rounding can add 1.
_MAX_WEIGHT_PAIR_SUM = 127
_MAX_ACTIVATION = 255
_MIN_CHANNEL_FRACTION = 0.05  # of the mean, as a channel that is inactive in calibration may be active on other images
_MIN_LINEAR_WIDTH = 64  # for a smaller layer, quantizing the input takes longer than the product
_MIN_CONV_CHANNELS = 8  # excludes the first convolution, which is cheap and whose errors are amplified most


class LayerWeights(NamedTuple):
    """The (outputs, inputs, ...) weights and the (outputs,) bias of a linear or convolutional layer."""

    weights: np.ndarray
    bias: np.ndarray

    def scale_outputs(self, factors: np.ndarray) -> "LayerWeights":
        return LayerWeights((self.weights.T * factors).T, self.bias * factors)

    def compute_input_importance(self) -> np.ndarray:
        """Return each input's fraction of an output's squared weights, summed over the outputs: (inputs,)."""
        squares = np.square(self.weights).reshape(*self.weights.shape[:2], -1).sum(2)
        return np.asarray((squares / (squares.sum(1, keepdims=True) + 1e-30)).sum(0))


class QuantizedWeights(NamedTuple):
    """Symmetric int8 weights, with a float32 scale and bias for each output channel."""

    integers: np.ndarray
    scales: np.ndarray
    bias: np.ndarray


def compute_smoothing_factors(inputs: ChannelStatistics, consumers: Sequence[LayerWeights]) -> np.ndarray:
    """Return the (C,) factors by which an activation is multiplied before quantization.

    A few wide channels would leave the others few levels, so half of each channel's log range is moved into the
    weights of its consumers (SmoothQuant; Xiao et al., 2023).
    """
    magnitude = np.maximum(inputs.maximum, -inputs.minimum)
    importance = np.sqrt(sum([layer.compute_input_importance() for layer in consumers] or [np.ones_like(magnitude)]))
    importance, magnitude = (np.maximum(x, _MIN_CHANNEL_FRACTION * x.mean()) + 1e-12 for x in (importance, magnitude))
    return np.asarray(np.sqrt(importance / magnitude), np.float32)


def quantize_weights(layer: LayerWeights, smoothing: np.ndarray, input_mean: np.ndarray) -> QuantizedWeights:
    """Quantize for inputs that are multiplied by `smoothing`. The bias corrects the error at `input_mean`."""
    weights = layer.weights.reshape(*layer.weights.shape[:2], -1) / smoothing[:, None]
    magnitude = np.abs(weights).max((1, 2))
    if weights.shape[1] % 2:  # which weights are adjacent then depends on the kernel
        magnitude = 2 * magnitude
    else:
        magnitude = np.maximum(magnitude, np.abs(weights[:, ::2] + weights[:, 1::2]).max((1, 2)))
    scales = np.where(magnitude > 0, magnitude / _MAX_WEIGHT_PAIR_SUM, 1).astype(np.float32)
    integers = np.rint(weights / scales[:, None, None])
    correction = (weights - integers * scales[:, None, None]).sum(2) @ (smoothing * input_mean)
    return QuantizedWeights(integers.astype(np.int8).reshape(layer.weights.shape), scales, layer.bias + correction)


def find_linear_layers(editor: GraphEditor) -> list[NodeProto]:
    """Return the MatMul nodes with constant weights that are large enough to gain from quantization."""
    shapes = {name: array.shape for name, array in editor.constants.items() if array.ndim == 2}
    products = (node for node in editor.nodes if node.op_type == "MatMul")
    return [node for node in products if min(shapes.get(node.input[1], [0])) >= _MIN_LINEAR_WIDTH]


def quantize_linear_layers(editor: GraphEditor, images: np.ndarray) -> bytes:
    """Return the graph with dynamic quantization. Each input is scaled by its own range, so run one image at a time."""
    input_names = {node.output[0]: node.input[0] for node in find_linear_layers(editor)}
    statistics = editor.collect_channel_statistics(set(input_names.values()), images, channel_axis=-1)
    nodes: list[NodeProto] = []
    fused_names: set[str] = set()
    for node in editor.nodes:
        if input_name := input_names.get(node.output[0]):
            layer, output_names = _fuse_bias_and_scale(editor, node)
            fused_names.update(output_names)
            nodes += _build_dynamic_matmul(editor, layer, statistics[input_name], input_name, output_names[-1])
        elif node.op_type == "Gelu":  # the tanh approximation takes half as long, and errs far less than quantization
            nodes.append(helper.make_node("FastGelu", node.input, node.output, domain="com.microsoft"))
        elif node.op_type == "Attention" and len(node.input) == 3:  # without a mask
            nodes += _build_multi_head_attention(editor, node)
        elif node.output[0] not in fused_names:
            nodes.append(node)
    return editor.serialize(nodes)


def _fuse_bias_and_scale(editor: GraphEditor, matmul: NodeProto) -> tuple[LayerWeights, list[str]]:
    """Return one layer for `matmul` and the constant Add and Mul nodes after it, and the names of all their outputs."""
    weights = editor.constants[matmul.input[1]].T
    layer, output_names = LayerWeights(weights, np.zeros_like(weights[:, 0])), [matmul.output[0]]
    while (node := editor.get_sole_consumer(output_names[-1])) and node.op_type in ("Add", "Mul"):
        left, right = node.input
        operand = editor.constants.get(right if left == output_names[-1] else left)
        if operand is None or operand.shape != layer.bias.shape:
            break
        layer = layer.scale_outputs(operand) if node.op_type == "Mul" else layer._replace(bias=layer.bias + operand)
        output_names.append(node.output[0])
    return layer, output_names


def _build_dynamic_matmul(
    editor: GraphEditor, layer: LayerWeights, inputs: ChannelStatistics, input_name: str, output_name: str
) -> list[NodeProto]:
    smoothing, smoothed_name = compute_smoothing_factors(inputs, [layer]), _get_smoothed_name(output_name)
    integers, scales, bias = quantize_weights(layer, smoothing, inputs.mean)
    constants = map(editor.add_constant, (integers.T, scales, np.zeros(len(scales), np.int8), bias))
    return [
        helper.make_node("Mul", [input_name, editor.add_constant(smoothing)], [smoothed_name]),
        helper.make_node("DynamicQuantizeMatMul", [smoothed_name, *constants], [output_name], domain="com.microsoft"),
    ]


def _build_multi_head_attention(editor: GraphEditor, attention: NodeProto) -> list[NodeProto]:
    """Return the same attention on (N, T, heads·D) inputs. The transposes added here cancel the model's own."""
    name, options = attention.output[0], {item.name: helper.get_attribute_value(item) for item in attention.attribute}
    shapes = [editor.shapes.get(value) for value in attention.input]
    if not shapes[0] or shapes.count(shapes[0]) < 3 or options.get("is_causal"):
        return [attention]
    (batch_size, head_count, token_count, head_width), nodes = shapes[0], []
    merged_shape = editor.add_constant([batch_size, token_count, head_count * head_width])
    split_shape = editor.add_constant([batch_size, token_count, head_count, head_width])
    inputs = [f"{name} {role}" for role in ("query", "key", "value")]
    for source, target in zip(attention.input, inputs, strict=True):
        nodes.append(helper.make_node("Transpose", [source], [f"{target} heads"], perm=[0, 2, 1, 3]))
        nodes.append(helper.make_node("Reshape", [f"{target} heads", merged_shape], [target]))
    attributes = {"domain": "com.microsoft", "num_heads": head_count, "scale": options.get("scale")}
    return [
        *nodes,
        helper.make_node("MultiHeadAttention", inputs, [f"{name} merged"], **attributes),
        helper.make_node("Reshape", [f"{name} merged", split_shape], [f"{name} heads"]),
        helper.make_node("Transpose", [f"{name} heads"], [name], perm=[0, 2, 1, 3]),
    ]


def is_relu_convnet(editor: GraphEditor) -> bool:
    """Return whether most convolutions read a ReLU. Other activations would need dequantization after every layer."""
    relu_outputs = {node.output[0] for node in editor.nodes if node.op_type == "Relu"}
    convs = [node for node in editor.nodes if node.op_type == "Conv"]
    return 2 * sum(_is_dense_conv(editor, node) and node.input[0] in relu_outputs for node in convs) > len(convs)


def quantize_convolutions(editor: GraphEditor, images: np.ndarray) -> bytes:
    """Return the graph with static quantization in QDQ format, which ONNX Runtime fuses into integer operators."""
    return editor.serialize(_ConvQuantizer(editor, images).build_nodes())


def _is_dense_conv(editor: GraphEditor, node: NodeProto) -> bool:
    if node.op_type != "Conv" or any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute):
        return False
    weights = editor.constants.get(node.input[1])
    return weights is not None and weights.ndim == 4 and weights.shape[1] >= _MIN_CONV_CHANNELS


def _get_smoothed_name(name: str) -> str:
    return f"{name} smoothed"


class _ConvQuantizer:
    """Quantizes dense convolutions, the Add and MaxPool nodes between them, and their feature maps.

    A feature map is stored multiplied by its smoothing factors, which the convolutions on both sides fold into their
    weights. Feature maps that are added together form one residual stream and share their factors.
    """

    def __init__(self, editor: GraphEditor, images: np.ndarray) -> None:
        self.editor = editor
        self.feature_maps: dict[str, str] = {}  # for each quantized node's output: itself, or its ReLU's output
        self.streams: dict[str, list[str]] = {}
        for node in editor.nodes:
            self._register_node(node)
        self.statistics = editor.collect_channel_statistics(self.streams, images, channel_axis=1)
        self.smoothing: dict[str, np.ndarray] = {}
        for name, stream in self.streams.items():
            if name == stream[0]:
                self.smoothing |= dict.fromkeys(stream, self._compute_smoothing(stream))

    def _register_node(self, node: NodeProto) -> None:
        if _is_dense_conv(self.editor, node):
            self.streams.setdefault(node.input[0], [node.input[0]])
            stream = []
        elif node.op_type in ("Add", "MaxPool") and all(name in self.streams for name in node.input):
            stream = [member for name in node.input for member in self.streams[name]]
        else:
            return
        consumer = self.editor.get_sole_consumer(node.output[0])
        feature_map = consumer.output[0] if consumer and consumer.op_type == "Relu" else node.output[0]
        self.feature_maps[node.output[0]] = feature_map
        stream.append(feature_map)
        self.streams |= dict.fromkeys(stream, stream)

    def _get_weights(self, conv: NodeProto) -> LayerWeights:
        weights, *bias = (self.editor.constants[name] for name in conv.input[1:] if name)
        return LayerWeights(weights, bias[0] if bias else np.zeros(len(weights), np.float32))

    def _compute_smoothing(self, stream: list[str]) -> np.ndarray:
        consumers = [node for name in stream for node in self.editor.consumers[name]]
        layers = [self._get_weights(node) for node in consumers if _is_dense_conv(self.editor, node)]
        return compute_smoothing_factors(ChannelStatistics.merge([self.statistics[name] for name in stream]), layers)

    def build_nodes(self) -> list[NodeProto]:
        nodes: list[NodeProto] = []
        quantized_outputs = set(self.feature_maps.values())
        for node in self.editor.nodes:
            name = node.output[0]
            nodes += self._quantize_node(node) if name in self.feature_maps else [node]
            if name in quantized_outputs:  # float32 consumers read it under its original name, without the smoothing
                node.output[0] = f"{name} float"
                nodes += self._build_qdq_pair(name)
                nodes.append(self._build_mul(_get_smoothed_name(name), 1 / self.smoothing[name], name))
            elif name in self.streams:
                nodes += [self._build_mul(name, self.smoothing[name], f"{name} float"), *self._build_qdq_pair(name)]
        return nodes

    def _quantize_node(self, node: NodeProto) -> list[NodeProto]:
        if node.op_type != "Conv":
            node.input[:] = map(_get_smoothed_name, list(node.input))
            return [node]
        input_name, feature_map = node.input[0], self.feature_maps[node.output[0]]
        layer = self._get_weights(node).scale_outputs(self.smoothing[feature_map])
        integers, scales, bias = quantize_weights(layer, self.smoothing[input_name], self.statistics[input_name].mean)
        constants = [self.editor.add_constant(array) for array in (integers, scales, np.zeros(len(scales), np.int8))]
        node.input[:] = _get_smoothed_name(input_name), f"{constants[0]} dequantized", self.editor.add_constant(bias)
        return [helper.make_node("DequantizeLinear", constants, [node.input[1]], axis=0), node]

    def _build_qdq_pair(self, name: str) -> list[NodeProto]:
        statistics, smoothing = self.statistics[name], self.smoothing[name]
        low, high = min(0, (statistics.minimum * smoothing).min()), max(0, (statistics.maximum * smoothing).max())
        scale = np.float32((high - low) / _MAX_ACTIVATION or 1)
        parameters = [self.editor.add_constant(scale), self.editor.add_constant(np.uint8(round(-low / scale)))]
        return [
            helper.make_node("QuantizeLinear", [f"{name} float", *parameters], [f"{name} quantized"]),
            helper.make_node("DequantizeLinear", [f"{name} quantized", *parameters], [_get_smoothed_name(name)]),
        ]

    def _build_mul(self, input_name: str, factors: np.ndarray, output_name: str) -> NodeProto:
        constant = self.editor.add_constant(factors[None, :, None, None])
        return helper.make_node("Mul", [input_name, constant], [output_name])
