"""Inspection and rewriting of an ONNX graph."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from demur.utils.onnx_runtime import add_graph_outputs, create_onnx_session

_MAX_CONCURRENT_IMAGES = 2  # each keeps all requested activations in memory


class ChannelStatistics(NamedTuple):
    """The (C,) mean, minimum and maximum of each channel of an activation."""

    mean: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray

    @classmethod
    def from_activation(cls, activation: np.ndarray, channel_axis: int) -> Self:
        axes = tuple(np.delete(np.arange(activation.ndim), channel_axis))
        return cls(activation.mean(axes), activation.min(axes), activation.max(axes))

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        means, minima, maxima = map(np.stack, zip(*parts, strict=True))
        return cls(means.mean(0), minima.min(0), maxima.max(0))


class GraphEditor:
    """Indexes a graph's `nodes` and `constants`, and the `consumers` and `shapes` of its values, for rewriting."""

    def __init__(self, graph: bytes) -> None:
        self.graph, self.model = graph, onnx.load_from_string(graph)
        self.nodes: list[NodeProto] = []
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.model.graph.initializer}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        self.outputs = {output.name for output in self.model.graph.output}
        dimensions = {value.name: value.type.tensor_type.shape.dim for value in self.model.graph.value_info}
        self.shapes = {name: [axis.dim_value for axis in axes] for name, axes in dimensions.items()}
        for node in self.model.graph.node:
            if node.op_type == "Identity" and node.input[0] in self.constants:  # how exporters share equal weights
                self.constants[node.output[0]] = self.constants[node.input[0]]
                continue
            self.nodes.append(node)
            for name in node.input:
                self.consumers[name].append(node)

    def add_constant(self, values: Any) -> str:
        """Add an initializer and return its name."""
        name = f"constant {len(self.constants)}"
        self.constants[name] = np.asarray(values)
        return name

    def get_sole_consumer(self, name: str) -> NodeProto | None:
        """Return the only node that reads the value `name`, or None if it has other uses."""
        return self.consumers[name][0] if len(self.consumers[name]) == 1 and name not in self.outputs else None

    def collect_channel_statistics(
        self, value_names: Iterable[str], images: np.ndarray, channel_axis: int
    ) -> dict[str, ChannelStatistics]:
        """Run the original graph on `images`, and return the statistics of each named intermediate value."""
        names = sorted(value_names)
        session = create_onnx_session(add_graph_outputs(self.graph, names), 1, optimize=False)

        def measure_image(image: np.ndarray) -> list[ChannelStatistics]:
            activations = session.run(names, {session.get_inputs()[0].name: image[None]})
            return [ChannelStatistics.from_activation(activation, channel_axis) for activation in activations]

        with ThreadPoolExecutor(_MAX_CONCURRENT_IMAGES) as executor:
            per_value = zip(*executor.map(measure_image, images), strict=True)
        return dict(zip(names, map(ChannelStatistics.merge, per_value), strict=True))

    def serialize(self, nodes: Sequence[NodeProto]) -> bytes:
        """Return a model of `nodes`, without the nodes and constants that no output depends on."""
        live_names, live_nodes = set(self.outputs), []
        for node in reversed(nodes):
            if not live_names.isdisjoint(node.output):
                live_names.update(node.input)
                live_nodes.append(node)
        constants = [numpy_helper.from_array(array, key) for key, array in self.constants.items() if key in live_names]
        graph = helper.make_graph(live_nodes[::-1], "demur", self.model.graph.input, self.model.graph.output, constants)
        opsets = [*self.model.opset_import, helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self.model.ir_version)
        return bytes(model.SerializeToString())
