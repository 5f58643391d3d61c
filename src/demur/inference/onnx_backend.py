"""Backends that run in ONNX Runtime on the CPU, without importing torch."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from demur.errors import DemurError
from demur.inference.backend import PIXELS, SALIENCY_UNSUPPORTED, BatchOutputs
from demur.io.preprocessing import Preprocessing
from demur.serialization.container import StoredFile
from demur.serialization.exported import INTERNAL_OUTPUTS, ExportedFile
from demur.serialization.schema import ScoringGraph, get_int8_graph
from demur.stored_keys import GRAPH_VALUES
from demur.utils.onnx_runtime import PIXEL_VALUES, OnnxRunner


class ExportedBackend:
    """Runs the graph of an exported file.

    Attributes:
        extractor_id: Identifies the features that `predict_from_features` takes. None if the file's format lacks them.
        feature_names: The names of those features.
    """

    supports_saliency = False

    def __init__(self, exported: ExportedFile, thread_count: int) -> None:
        description = exported.description
        self.preprocessing, self.reasons = exported.preprocessing, description.reasons
        self.precision_key, self.extractor_id = description.precision, description.extractor_id
        self.feature_names = frozenset(description.feature_names)
        self._runner = OnnxRunner(exported.graph, thread_count)

    def predict(self, pixels: np.ndarray) -> BatchOutputs:
        if pixels.dtype != np.uint8:
            raise DemurError(f"an exported file takes 8-bit images, not preprocessed tensors of {pixels.dtype}")
        images = np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:3], 3)))
        return _to_batch_outputs(self._runner({"images": images}))

    def predict_from_features(self, features: Mapping[str, np.ndarray]) -> BatchOutputs:
        """Return the outputs of the part of the graph that follows the extractor, for (N, ...) `feature_names`."""
        return _to_batch_outputs(self._scorer(features))

    @cached_property
    def _scorer(self) -> OnnxRunner:
        from demur.utils.onnx_graphs import extract_subgraph  # imports onnx

        input_names = [GRAPH_VALUES.get(name, name) for name in self.feature_names]
        graph = extract_subgraph(self._runner.graph, input_names, ["score", "probabilities", *INTERNAL_OUTPUTS])
        return OnnxRunner(graph, self._runner.thread_count)

    def compute_saliency(self, pixels: np.ndarray) -> np.ndarray:
        raise DemurError(SALIENCY_UNSUPPORTED)


def _to_batch_outputs(outputs: Mapping[str, np.ndarray]) -> BatchOutputs:
    # Format 1 has one reason and no pixel check.
    reason_indices = outputs.get("reason", np.zeros(len(outputs["score"]), int))
    is_pixel_outlier = outputs.get("is_pixel_outlier", np.zeros(len(outputs["score"]), bool))
    return BatchOutputs(outputs["score"][:, None], outputs["probabilities"], reason_indices, is_pixel_outlier)


class Int8Backend:
    """Runs the two graphs of a guard file: the int8 extractor, then the scoring graph.

    Saliency maps need gradients, so they are delegated to `compute_torch_saliency`.
    """

    precision_key = "int8"

    def __init__(
        self,
        stored: StoredFile,
        preprocessing: Preprocessing,
        scoring_graph: ScoringGraph,
        compute_torch_saliency: Callable[[np.ndarray], np.ndarray],
        thread_count: int,
    ) -> None:
        self.preprocessing, self.reasons = preprocessing, scoring_graph.reasons
        # A user's own architecture cannot be rebuilt from the file.
        self.supports_saliency = stored.metadata.get("architecture", {}).get("library") != "user"
        self._compute_torch_saliency = compute_torch_saliency
        self._extractor = OnnxRunner(get_int8_graph(stored) or b"", thread_count)
        self._scorer = OnnxRunner(scoring_graph.graph, thread_count)

    def predict(self, pixels: np.ndarray) -> BatchOutputs:
        features = self._extractor({PIXEL_VALUES: pixels.astype(np.float32)})
        return BatchOutputs(**self._scorer({PIXELS: pixels, **features}))

    def compute_saliency(self, pixels: np.ndarray) -> np.ndarray:
        return self._compute_torch_saliency(pixels)
