"""Export of a guard as one ONNX file that runs without torch."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from demur.calibration.feature_store import select_primary_detector
from demur.comparison.fingerprints import compute_extractor_id
from demur.comparison.memory import MemoryUnavailableError
from demur.comparison.result import Comparison
from demur.data.sources import Inputs
from demur.decision.policy import Policy
from demur.decision.records import PRIMARY_DETECTOR, ScoreBatch, mask_pixel_outliers
from demur.errors import DemurError, format_option
from demur.guard import Guard, compare, get_predictor
from demur.inference.export_graph import build_export_graph
from demur.inference.predictor import Predictor
from demur.inference.torch_backend import TorchBackend
from demur.io.reader import format_mismatch_error
from demur.models.onnx.extractor import OnnxExtractor
from demur.options import FilePath, check_keywords
from demur.quantization.synthetic import generate_synthetic_images
from demur.serialization.exported import INTERNAL_OUTPUTS, GraphDescription, encode_exported_file, parse_exported_file
from demur.serialization.guard_state import GuardState
from demur.stored_keys import GRAPH_VALUES
from demur.utils.console import logger
from demur.utils.onnx_runtime import add_graph_outputs, create_onnx_session
from demur.utils.outputs import check_output_path, write_bytes

TOLERANCE = 0.02
MAX_CHANGED_FRACTION = 0.005
_ROUNDING_ERROR = 1e-3
_SYNTHETIC_IMAGE_COUNT = 8


class ExportResult(dict[str, float]):
    """The largest differences between a guard and its exported file: `probability`, `score` and `p_value`.

    That of the score is relative to its distance from the median calibration score.

    Attributes:
        comparison: The result of `demur.compare` for the guard and the file, both in the file's `precision`.
        precision: `int8` or `fp32`.
    """

    def __init__(self, comparisons: Sequence[Comparison], precision: str) -> None:
        differences = [comparison.max_differences for comparison in comparisons]
        super().__init__({key: float(np.max([entry[key] for entry in differences])) for key in differences[0]})
        self.comparison, self.precision = comparisons[-1], precision


@check_keywords
def export(
    guard: Guard,
    path: FilePath,
    check_on: Inputs | None = None,
    *,
    decision: bool = False,
    precision: str | None = None,
) -> ExportResult:
    """Write the normalization, classifier, primary detector and conformal p-value as one ONNX file.

    The file takes `images` (uint8, N×H×W×3, at the guard's size) and returns `probabilities`, `score` and `p_value`.
    It is written only if it decides as the guard does. Returns the largest differences, with the `comparison`.

    Args:
        guard: The guard to export.
        path: The file to write.
        check_on: Your own images, to compare the file with the guard on. Default: those in the guard's memory.
            Synthetic images are always checked too.
        decision: Add a fourth output, `defer`. It is always added if the p-value alone does not decide.
        precision: `int8` or `fp32`. The file decides as the guard does with this `precision`. Default: int8 if the
            guard decides in int8 on a CPU, and else fp32.
    """
    output_path, state = check_output_path(path), guard.state
    _check_exportable(state)
    precision = _select_precision(get_predictor(guard), precision)
    policy = get_predictor(guard).config.get_policy(precision, state.settings)
    content = _build_file(state, policy, precision, decision or not policy.is_decided_by_p_value)
    exported = Guard(Predictor.from_exported(parse_exported_file(content, path)))

    # Stored features bypass the extractor, so it is always run on synthetic images.
    images = generate_synthetic_images(_SYNTHETIC_IMAGE_COUNT, state.classifier.extractor.preprocessing.size, 3)
    comparisons = [compare(guard, exported, images, device="cpu", precision=precision)]
    comparisons[0].update(source="synthetic images", data=None)
    with suppress(MemoryUnavailableError):
        comparisons.append(compare(guard, exported, check_on, device="cpu", precision=precision))
    _check_policy(policy, get_predictor(exported).create_job().policy)
    for comparison in comparisons:
        _check_agreement(comparison, policy)
    _check_graph_outputs(content, images, policy)
    write_bytes(output_path, content)
    return ExportResult(comparisons, precision)


def _check_exportable(state: GuardState) -> None:
    extractor, preprocessing = state.classifier.extractor, state.classifier.extractor.preprocessing
    if isinstance(extractor, OnnxExtractor) or not preprocessing.is_image:
        raise DemurError("only a guard around a torch network for 2-D images can be exported; ship the guard itself")
    detector_name = list(state.detectors)[PRIMARY_DETECTOR]
    if state.detectors[detector_name].requires_gradients:
        advice = f"put another detector first in {format_option('detectors')}"
        raise DemurError(f"{detector_name} needs gradients, which ONNX lacks; {advice}")
    if preprocessing.mismatch_reason:
        raise DemurError(format_mismatch_error(preprocessing.mismatch_reason))
    if preprocessing.tensors_only:
        options = f"{format_option('mean')} and {format_option('std')}"
        raise DemurError(f"this guard's normalization is unknown; fit it with {options} to export it")


def _select_precision(predictor: Predictor, requested: str | None) -> str:
    """Return the precision in which the guard decides on a CPU with `requested`, but `fp32` for bfloat16."""
    runtime = predictor.build_runtime({"device": "cpu", "precision": requested}, require_calibration=False)
    precision = "int8" if predictor.resolve_precision_key(runtime) == "int8" else "fp32"
    if precision not in predictor.config.calibration:
        raise DemurError(f"this guard has no calibration in {precision}; calibrate it again to export it")
    if (default_key := predictor.resolve_precision_key(predictor.build_runtime({}))) != precision:
        options = format_option("precision", precision)
        if precision == "int8":
            options += f" and {format_option('device', 'cpu')}"
        logger.warning(
            "The file will decide as the guard does with %s, not as with its default on this machine, %s",
            options,
            default_key,
        )
    return precision


def _build_file(state: GuardState, policy: Policy, precision: str, with_decision: bool) -> bytes:
    extractor, detector_set = state.classifier.extractor, select_primary_detector(state.detector_set)
    (detector_name,) = detector_set.detectors
    backend = TorchBackend(extractor, detector_set, state.pixel_check, torch.device("cpu"), precision)
    int8_graph = extractor.int8_graph if precision == "int8" else None
    model, feature_names = build_export_graph(backend, policy, int8_graph, with_decision)
    description = GraphDescription(
        detector_name, backend.reasons, precision, compute_extractor_id(state), tuple(feature_names)
    )
    return encode_exported_file(model, state.to_metadata(), policy, description)


def _check_policy(policy: Policy, restored: Policy) -> None:
    """Raise unless the policy that the file's metadata restores decides as `policy` does on equal outputs."""
    batch = policy.calibration_units.score_batch
    expected, actual = (
        (side.compute_accept_mask(batch).tolist(), side.labeler.predict_labels(batch.probabilities))
        for side in (policy, restored)
    )
    if actual != expected:
        raise DemurError("the ONNX model's metadata disagrees with the guard's settings, so it was not written")


def _check_agreement(comparison: Comparison, policy: Policy) -> None:
    """Raise unless the outputs are within `TOLERANCE`, and at most `MAX_CHANGED_FRACTION` of the decisions differ.

    If the outputs differ only by rounding, each change is a tie with a threshold, and any number of them is allowed:
    a threshold is the score of a calibration image, which the memory holds and which may have duplicates.
    """
    differences, errors = comparison.max_differences, comparison["overall"]
    if errors["old_errors"] == comparison["images"]:
        raise DemurError(f"none of the images in {format_option('check_on')} can be scored, so no file was written")
    output_difference = np.max([differences["score"], differences["probability"]])
    if output_difference <= _ROUNDING_ERROR and errors["old_errors"] == errors["new_errors"]:
        return
    max_changes = max(1, len(policy.conformal.class_offsets), MAX_CHANGED_FRACTION * comparison["images"])
    p_value_step = 1.01 * float(np.abs(np.diff(policy.conformal.step_p_values)).max())
    is_close = output_difference <= TOLERANCE and differences["p_value"] <= max(TOLERANCE, p_value_step)
    if not is_close or max(comparison.changed_decisions, comparison.changed_labels) > max_changes:
        raise DemurError(
            f"the ONNX model disagrees with the guard, so it was not written: {comparison.changed_decisions} decisions "
            f"and {comparison.changed_labels} labels of {comparison['images']} differ; "
            f"the largest differences are {differences}"
        )


def _check_graph_outputs(content: bytes, images: np.ndarray, policy: Policy) -> None:
    """Check what other clients use and demur does not: batches of several images, and the graph's own `p_value`."""
    session = create_onnx_session(add_graph_outputs(content, INTERNAL_OUTPUTS), torch.get_num_threads())
    output_names = ["probabilities", "score", "p_value", GRAPH_VALUES["is_pixel_outlier"]]
    probabilities, scores, p_values, is_pixel_outlier = session.run(output_names, {"images": images})
    (first_score,) = session.run(["score"], {"images": images[:1]})
    if not np.allclose(scores[:1], first_score, TOLERANCE, TOLERANCE * policy.id_scores.std()):
        raise DemurError("the ONNX model's scores depend on the batch size, so it was not written")
    batch, conformal = ScoreBatch(mask_pixel_outliers(scores, is_pixel_outlier), probabilities), policy.conformal
    if not np.allclose(p_values, conformal.compute_p_values(conformal.apply_class_offsets(batch))):
        raise DemurError("the ONNX model's p-values disagree with its scores, so it was not written")
