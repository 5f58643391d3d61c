"""Export of torch code with the dynamo-based ONNX exporter, and the int8 graph of an extractor."""

import gc
import io
import logging
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import cache, cached_property, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from demur.errors import DemurError, describe_exception
from demur.io.preprocessing import Preprocessing
from demur.models.extractor import ExtractorSession, Int8UnsupportedError, Normalizer
from demur.models.features import Features
from demur.models.runtime import ieee_precision_scope
from demur.quantization.synthetic import generate_synthetic_images
from demur.stored_keys import GRAPH_VALUES
from demur.utils.onnx_runtime import PIXEL_VALUES, OnnxRunner

PORTABLE_OPSET, _INTERNAL_OPSET = 20, 23  # 23 has a fused Attention operator
_CALIBRATION_IMAGE_COUNT = 12  # synthetic images do as well as the user's, and give each backbone a single graph
_export_lock = threading.Lock()  # the exporter keeps global state
_memoize = cache(cache)  # returns the same cache for the same function

aten = torch.ops.aten
_ALLOCATING_OPS = (aten.conv2d.default, aten.add_.Tensor, aten.add.Tensor)
_OUT_OF_PLACE_OPS = {aten.relu_.default: aten.relu.default, aten.add_.Tensor: aten.add.Tensor}


class _FunctionModule(nn.Module):
    """Wraps a function of named tensors.

    The modules that it calls are deliberately not submodules. The exporter would swap their weights for fake tensors
    while other threads may use them, and would not let a hook end the forward pass early with an exception.
    """

    def __init__(self, function: Callable[[Features], Features], input_names: list[str]) -> None:
        super().__init__()
        self.function, self.input_names = function, input_names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(dict(zip(self.input_names, inputs, strict=True))).values())


def export_function(
    function: Callable[[Features], Features],
    example: Features,
    dynamic_batch: bool = False,
    opset: int = _INTERNAL_OPSET,
) -> Any:
    """Return an `onnx.ModelProto` of `function` for inputs shaped like `example`, with no paths or stack traces.

    With `dynamic_batch`, for other runtimes, the model takes any batch size and is fully optimized. Any other is
    exported faster, and leaves optimization to ONNX Runtime.
    """
    from onnx_ir.passes import common as passes
    from onnxscript import optimizer

    module, inputs = _FunctionModule(function, list(example)).eval(), tuple(example.values())
    with _configure_exporter():
        output_names = list(function(example))  # also fills caches, which must not hold the exporter's fake tensors
        export: Any = partial(
            torch.onnx.export,
            input_names=[GRAPH_VALUES.get(name, name) for name in example],
            output_names=[GRAPH_VALUES.get(name, name) for name in output_names],
            opset_version=opset,
            dynamic_shapes=(tuple({0: "N"} for _ in inputs),) if dynamic_batch else None,
            optimize=dynamic_batch,
            verbose=False,
        )
        program = None
        if not dynamic_batch:
            with suppress(torch.onnx.OnnxExporterError):  # a few operators can be translated only once decomposed
                program = export(_capture_program(module, inputs))
        program = program or export(module, inputs)
        model = program.model
        # The quantizer needs weights as initializers, so they are transposed here whatever their size.
        optimizer.inline(model)
        optimizer.fold_constants(model, should_fold=lambda node: node.op_type == "Transpose" or None)
        optimizer.remove_unused_nodes(model)
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        passes.ClearMetadataAndDocStringPass()(model)
        return program.model_proto


def _capture_program(module: nn.Module, inputs: tuple[Tensor, ...]) -> torch.export.ExportedProgram:
    """Return a program that skips the exporter's decomposition, a second and slower trace, if no operator needs it."""
    program = torch.export.export(module, inputs)
    run_decompositions = program.run_decompositions

    def decompose_if_needed(table: Mapping[Any, Any]) -> torch.export.ExportedProgram:
        targets = {node: _get_functional_op(node) for node in program.graph.nodes if node.op == "call_function"}
        if any(target is None or target in table for target in targets.values()):
            return run_decompositions(table)
        for node, target in targets.items():
            node.target = target
        return program

    program.run_decompositions = decompose_if_needed
    return program


def _get_functional_op(node: Any) -> Any:
    """Return an equivalent of the node's operator that mutates nothing and has no subgraph, or None."""
    if node.target in _OUT_OF_PLACE_OPS and node.args[0].target in _ALLOCATING_OPS and len(node.args[0].users) == 1:
        return _OUT_OF_PLACE_OPS[node.target]  # no other node can observe the mutation
    if node.target is aten.to.dtype and len(node.args) == 2 and not node.kwargs:
        return torch.ops.prims.convert_element_type.default
    if node.target is aten.batch_norm.default or isinstance(node.target, torch._ops.HigherOrderOperator):
        return None
    return None if hasattr(node.target, "_schema") and node.target._schema.is_mutable else node.target


@contextmanager
def _configure_exporter() -> Iterator[None]:
    """Silence the exporter, disable its costliest bookkeeping, and convert its exceptions to DemurError."""
    with _export_lock, ExitStack() as stack, warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        with suppress(ImportError, AttributeError):  # private to torch, and they only save time
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            build_registry = staticmethod(_memoize(ONNXRegistry.from_torchlib))
            stack.enter_context(patch.object(ONNXRegistry, "from_torchlib", build_registry))
            stack.enter_context(patch("torch.fx.config.do_not_emit_stack_traces", True))
        try:
            with torch.no_grad(), ieee_precision_scope:  # the exporter fails under some `fp32_precision` settings
                yield
        except Exception as error:  # the exporter wraps whatever the model's code raises
            cause = describe_exception(error.__cause__ or error)
            raise DemurError(f"the model cannot be exported to ONNX: {cause}") from error


def build_int8_graph(float_session: ExtractorSession, preprocessing: Preprocessing) -> bytes:
    """Return a quantized ONNX graph from `PIXEL_VALUES` to the features of `float_session`, which is on the CPU."""
    from demur.quantization import int8  # imports onnx

    normalizer = Normalizer(preprocessing)
    images = generate_synthetic_images(_CALIBRATION_IMAGE_COUNT, preprocessing.size, preprocessing.channels)
    images = images.astype(np.float32)

    def extract_features(inputs: Features) -> Features:
        return float_session.forward_inputs(normalizer.normalize(inputs[PIXEL_VALUES].permute(0, 3, 1, 2)))

    model = export_function(extract_features, {PIXEL_VALUES: torch.from_numpy(images[:1])})
    editor = int8.GraphEditor(model.SerializeToString())
    is_convnet = int8.is_relu_convnet(editor)
    if not (is_convnet or int8.find_linear_layers(editor)):
        raise Int8UnsupportedError("it has too few linear layers, or convolutions after a ReLU, to gain from int8")
    quantize = int8.quantize_convolutions if is_convnet else int8.quantize_linear_layers
    try:
        graph = quantize(editor, images)
        OnnxRunner(graph, thread_count=1)({PIXEL_VALUES: images[:1]})
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise DemurError(f"its ONNX graph cannot be quantized: {describe_exception(error)}") from error
    return graph


class Int8Session(ExtractorSession):
    """Runs an int8 graph. It has no gradients, so saliency maps come from a float32 session, created on first use."""

    def __init__(self, graph: bytes, preprocessing: Preprocessing, create_float_session: Callable[[], Any]) -> None:
        super().__init__()
        self.runner, self.normalizer = OnnxRunner(graph, torch.get_num_threads()), Normalizer(preprocessing)
        self._create_float_session = create_float_session

    @cached_property
    def float_session(self) -> ExtractorSession:
        return self._create_float_session()

    def forward(self, batch: Tensor) -> Features:
        if batch.is_floating_point():
            batch = self.normalizer.invert(batch.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        features = self.runner({PIXEL_VALUES: batch.float().contiguous().numpy()})
        return {name: torch.from_numpy(values) for name, values in features.items()}

    def compute_saliency(
        self, batch: Tensor, required_features: Collection[str], score_function: Callable[[Features], Tensor]
    ) -> np.ndarray:
        return self.float_session.compute_saliency(batch, required_features, score_function)
