"""The graph of an exported file, from uint8 images to decisions, as a chain of ONNX models."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from demur.decision.policy import Policy
from demur.decision.records import ScoreBatch, mask_pixel_outliers
from demur.detectors.outliers import compute_pixel_statistics
from demur.inference.backend import PIXEL_STATISTICS
from demur.inference.torch_backend import TorchBackend
from demur.io.preprocessing import Preprocessing
from demur.models.features import Features
from demur.models.torch.onnx_export import PORTABLE_OPSET, export_function
from demur.quantization.synthetic import generate_synthetic_images
from demur.serialization.exported import INTERNAL_OUTPUTS
from demur.utils.onnx_runtime import PIXEL_VALUES

_EXAMPLE_BATCH_SIZE = 2  # the exporter would treat a batch size of 1 as static


class ExportGraph(NamedTuple):
    """An `onnx.ModelProto`, and the names of the values from which its last stage computes the outputs."""

    model: Any
    feature_names: list[str]


def build_export_graph(
    backend: TorchBackend, policy: Policy, int8_graph: bytes | None, with_decision: bool
) -> ExportGraph:
    """Return the graph that computes what `backend` and `policy` do. `int8_graph` is the one that `backend` runs.

    That graph is embedded unchanged, and runs on one image at a time as it does in the guard. Its dynamic ranges are
    those of its whole input, so in a batch an image's score would depend on the other images.
    """
    import onnx

    from demur.utils import onnx_graphs

    preprocessing, extractor_session = backend.preprocessing, backend.pipeline.extractor_session
    feature_names = sorted(backend.required_features)

    def compute_features(inputs: Features, runs_extractor: bool) -> Features:
        pixels = _convert_channels(inputs["images"], preprocessing)
        statistics = {PIXEL_STATISTICS: compute_pixel_statistics(pixels, preprocessing)} if backend.pixel_check else {}
        if not runs_extractor:
            return statistics | {PIXEL_VALUES: pixels.float()}
        features = extractor_session(pixels)
        return statistics | {name: features[name] for name in feature_names}

    images = {"images": torch.from_numpy(generate_synthetic_images(_EXAMPLE_BATCH_SIZE, preprocessing.size, 3))}
    with torch.no_grad():
        example = compute_features(images, runs_extractor=True)
    opset, int8_stage = PORTABLE_OPSET, {}
    if int8_graph:
        int8_model = onnx_graphs.upgrade_opset(onnx.load_from_string(int8_graph), opset)
        opset, int8_stage = onnx_graphs.get_opset_version(int8_model), {"int8": onnx_graphs.map_over_batch(int8_model)}
    export = partial(export_function, dynamic_batch=True, opset=opset)
    stages = {
        "input": export(partial(compute_features, runs_extractor=not int8_graph), images),
        **int8_stage,
        "scorer": export(partial(_compute_outputs, backend, policy, with_decision), example),
    }
    output_names = [port.name for port in stages["scorer"].graph.output if port.name not in INTERNAL_OUTPUTS]
    return ExportGraph(onnx_graphs.chain_models(stages, output_names), list(example))


def _convert_channels(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Return (N, H, W, 3) uint8 images in the model's channels, with Pillow's grayscale conversion, bit for bit."""
    if preprocessing.channels != 1 and not preprocessing.grayscale:
        return images
    red, green, blue = images.int().split(1, 3)
    gray = ((19595 * red + 38470 * green + 7471 * blue + 32768) // 65536).to(torch.uint8)
    return gray.expand(-1, -1, -1, preprocessing.channels)


def _compute_outputs(backend: TorchBackend, policy: Policy, with_decision: bool, features: Features) -> Features:
    """Return the exported file's outputs and the `INTERNAL_OUTPUTS`, from extractor features and pixel statistics."""
    conformal = policy.conformal
    outputs = backend.score_statistics(features.get(PIXEL_STATISTICS), backend.pipeline.heads(features))
    scores = outputs.scores.squeeze(1)
    batch = ScoreBatch(mask_pixel_outliers(scores, outputs.is_pixel_outlier), outputs.probabilities)
    # A comparison with NaN is false, so a NaN score gets the lowest p-value.
    is_at_least = torch.from_numpy(conformal.sorted_scores) >= conformal.apply_class_offsets(batch).unsqueeze(1)
    ranks = len(conformal.sorted_scores) - is_at_least.long().sum(1)
    p_values = torch.from_numpy(_round_down_to_float32(conformal.step_p_values))[ranks]
    results = {"probabilities": outputs.probabilities, "score": scores, "p_value": p_values}
    if with_decision:
        results["defer"] = ~policy.compute_accept_mask(batch)
    return results | dict(zip(INTERNAL_OUTPUTS, (outputs.reason_indices, outputs.is_pixel_outlier), strict=True))


def _round_down_to_float32(p_values: np.ndarray) -> np.ndarray:
    """Rounding to nearest would put 1/20 above 0.05 for a client that compares in float64."""
    nearest = p_values.astype(np.float32)
    return np.where(nearest > p_values, np.nextafter(nearest, np.float32(0)), nearest)
