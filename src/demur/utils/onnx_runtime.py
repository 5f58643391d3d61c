"""ONNX Runtime inference on the CPU. Nothing here imports torch."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from demur.stored_keys import GRAPH_VALUES, KeyMap

PIXEL_VALUES = "pixel_values"
"""The input of an int8 graph: (1, H, W, C) float32 pixel values from 0 to 255."""

_MAX_THREADS_PER_IMAGE = 8
_LOG_LEVEL_FATAL = 4


def create_onnx_session(graph: bytes, thread_count: int, optimize: bool = True) -> Any:
    """Return an `onnxruntime.InferenceSession` with `thread_count` intra-op threads."""
    import onnxruntime

    # ORT_DISABLE_TELEMETRY has no effect on Windows' ETW builds, or if the caller imported onnxruntime before demur.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, _LOG_LEVEL_FATAL
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads release their cores
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def add_graph_outputs(graph: bytes, names: Iterable[str]) -> bytes:
    """Return `graph` with the intermediate values `names` as additional outputs."""
    import onnx

    addition = onnx.ModelProto(graph=onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in names]))
    return graph + bytes(addition.SerializeToString())  # concatenated protocol buffers are merged


class OnnxRunner:
    """Runs a graph on one image at a time, so that no result depends on the rest of the batch.

    Images run in parallel, one per thread, which is the most efficient; only very small batches use intra-op threads.
    `keys` maps the caller's input and output names to those in the graph, and is empty for a user's graph.
    """

    def __init__(self, graph: bytes, thread_count: int, keys: KeyMap = GRAPH_VALUES) -> None:
        self.graph, self.thread_count = graph, thread_count
        self._names = {stored_name: name for name, stored_name in keys.items()}

    @cached_property
    def _single_threaded_session(self) -> Any:
        return create_onnx_session(self.graph, 1)

    @cached_property
    def _multithreaded_session(self) -> Any:
        return create_onnx_session(self.graph, min(self.thread_count, _MAX_THREADS_PER_IMAGE))

    @cached_property
    def _executor(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.thread_count, "demur-graph")

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return all (N, ...) outputs by name. Entries of `batch` that the graph does not read are ignored."""
        image_count = len(next(iter(batch.values())))
        is_sequential = self.thread_count == 1 or image_count**2 < min(self.thread_count, _MAX_THREADS_PER_IMAGE)
        session = self._multithreaded_session if is_sequential else self._single_threaded_session
        inputs = {port.name: batch[self._names.get(port.name, port.name)] for port in session.get_inputs()}
        output_names = [self._names.get(port.name, port.name) for port in session.get_outputs()]

        def run_image(index: int) -> list[np.ndarray]:
            return list(session.run(None, {name: values[index : index + 1] for name, values in inputs.items()}))

        indices = range(image_count)
        results = map(run_image, indices) if is_sequential else self._executor.map(run_image, indices)
        return dict(zip(output_names, map(np.concatenate, zip(*results, strict=True)), strict=True))
