"""The heads and detectors as an ONNX graph. Together with the int8 graph, it lets a guard score without torch."""

import numpy as np
import torch

from demur.errors import DemurError, describe_exception
from demur.inference.backend import PIXELS
from demur.inference.torch_backend import TorchBackend
from demur.models.features import Features
from demur.models.runtime import use_ieee_float32
from demur.models.torch.onnx_export import export_function
from demur.quantization.synthetic import generate_synthetic_images
from demur.serialization.schema import ScoringGraph
from demur.utils.console import logger
from demur.utils.onnx_runtime import OnnxRunner

_CHECK_IMAGE_COUNT = 4
_TOLERANCE = 1e-3


def build_scoring_graph(backend: TorchBackend) -> ScoringGraph | None:
    """Return a graph from `PIXELS` and the extractor's features to `backend`'s outputs, or None if export fails."""
    preprocessing = backend.preprocessing
    pixels = torch.from_numpy(generate_synthetic_images(_CHECK_IMAGE_COUNT, preprocessing.size, preprocessing.channels))

    def score_inputs(inputs: Features) -> Features:
        features = {name: values for name, values in inputs.items() if name != PIXELS}
        outputs = backend.score_features(inputs[PIXELS], backend.pipeline.heads(features))
        return {name: values for name, values in outputs._asdict().items() if values is not None}

    with torch.inference_mode(False), torch.no_grad(), use_ieee_float32(backend.device):
        batch = {PIXELS: pixels, **backend.pipeline.extractor_session(pixels)}
        try:
            example = {name: values[:1] for name, values in batch.items()}
            graph = export_function(score_inputs, example).SerializeToString()
            actual = OnnxRunner(graph, thread_count=1)({name: values.numpy() for name, values in batch.items()})
            for name, expected in score_inputs(batch).items():
                if not np.allclose(actual[name], expected.numpy(), _TOLERANCE, _TOLERANCE):
                    raise DemurError(f"the ONNX graph's output {name!r} differs from torch's by over {_TOLERANCE}")
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            logger.warning("The guard will need torch to score, and so start slower: %s", describe_exception(error))
            return None
    return ScoringGraph(graph, backend.reasons)
