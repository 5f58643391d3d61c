"""Composition of ONNX models. Nothing here imports torch."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, compose, helper, numpy_helper, version_converter


def map_over_batch(model: ModelProto) -> ModelProto:
    """Return a model that runs `model`, whose batch size is fixed at 1, on each of N rows in a `Scan` loop."""
    graph, body = model.graph, compose.add_prefix(model, "row/").graph
    inputs, outputs = ([f"{port.name} rows" for port in ports] for ports in (graph.input, graph.output))
    nodes = [
        *(helper.make_node("Unsqueeze", [port.name, "axis"], [f"{port.name} rows"]) for port in graph.input),
        helper.make_node("Scan", inputs, outputs, body=body, num_scan_inputs=len(inputs)),
        *(helper.make_node("Squeeze", [f"{port.name} rows", "axis"], [port.name]) for port in graph.output),
    ]
    axis = numpy_helper.from_array(np.array([1], np.int64), "axis")
    batched = helper.make_graph(nodes, graph.name, graph.input, graph.output, [axis])
    for port in (*batched.input, *batched.output):
        port.type.tensor_type.shape.dim[0].dim_param = "N"
    return helper.make_model(batched, opset_imports=model.opset_import, ir_version=model.ir_version)


def upgrade_opset(model: ModelProto, version: int) -> ModelProto:
    """Return `model` in at least this `version` of the default operator set."""
    return version_converter.convert_version(model, version) if get_opset_version(model) < version else model


def get_opset_version(model: ModelProto) -> int:
    """Return the model's version of the default operator set."""
    return next(opset.version for opset in model.opset_import if not opset.domain)


def chain_models(stages: Mapping[str, ModelProto], output_names: Collection[str]) -> ModelProto:
    """Return one model in which each stage reads the earlier stages' outputs by name. All need the same opset.

    Its inputs are those of the first stage. Every stage's outputs keep their names and types, so `extract_subgraph`
    can cut there; all other values are prefixed with their stage's key.
    """
    graph = GraphProto(name="demur", input=next(iter(stages.values())).graph.input)
    opsets: dict[str, onnx.OperatorSetIdProto] = {}
    for key, model in stages.items():
        stage = compose.add_prefix(model, f"{key}/").graph
        graph.node.extend(
            helper.make_node("Identity", [port.name], [f"{key}/{port.name}"]) for port in model.graph.input
        )
        graph.node.extend(stage.node)
        graph.initializer.extend(stage.initializer)
        graph.value_info.extend(stage.value_info)
        for port in model.graph.output:
            graph.node.append(helper.make_node("Identity", [f"{key}/{port.name}"], [port.name]))
            (graph.output if port.name in output_names else graph.value_info).append(port)
        opsets |= {opset.domain: opset for opset in model.opset_import}
    ir_version = max(model.ir_version for model in stages.values())
    return helper.make_model(graph, opset_imports=list(opsets.values()), ir_version=ir_version)


def extract_subgraph(graph: bytes, input_names: Collection[str], output_names: Collection[str]) -> bytes:
    """Return the part of `graph` between the named values, whose types it must record."""
    extractor = onnx.utils.Extractor(onnx.load_from_string(graph))
    return bytes(extractor.extract_model(list(input_names), list(output_names)).SerializeToString())
