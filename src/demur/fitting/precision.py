"""The choice of a guard's precision: int8 where it is requested, or where it decides as float32 does."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import reduce

import numpy as np
import torch

from demur.calibration.agreement import Int8Agreement, estimate_agreement
from demur.calibration.feature_store import ExtractorRunner
from demur.calibration.tables import HeldOutScores
from demur.data.classes import Classes
from demur.data.splits import Splits
from demur.decision.calibration_table import CalibrationTable
from demur.decision.criteria import PolicySettings
from demur.decision.labeling import Labeler
from demur.decision.policy import Policy
from demur.errors import DemurError, format_option
from demur.models.extractor import Extractor, Int8UnsupportedError
from demur.models.features import Features
from demur.models.runtime import TorchRuntime
from demur.utils.console import logger

INT8_CHECK_IMAGE_COUNT = 16
_MAX_QUANTIZATION_ERROR = 0.7  # see compute_quantization_error. Beyond it, the graph is unfit for any use.
_LOW_CONFIDENCE_IMAGE_COUNT = 32
_PILOT_FIT_SIZE, _PILOT_HELD_OUT_SIZE = 256, 128


class QuantizedRunner(ExtractorRunner):
    """A runner for an extractor that has just been quantized, which can still return to the original.

    Attributes:
        quantization_error: The result of `compute_quantization_error` on a few images.
    """

    def __init__(
        self, original: Extractor, required_features: Collection[str], runtime: TorchRuntime, pixels: np.ndarray
    ) -> None:
        super().__init__(original.quantize(required_features), required_features, runtime)
        self._original, cpu_runtime = original, replace(runtime, device="cpu")
        float_runner = ExtractorRunner(original, required_features, replace(cpu_runtime, precision="fp32"))
        int8_runner = self if runtime.is_cpu else ExtractorRunner(self.extractor, required_features, cpu_runtime)
        features = float_runner.extract(pixels), int8_runner.extract_and_cache(pixels)
        self.quantization_error = compute_quantization_error(*features)

    def create_unquantized(self) -> ExtractorRunner:
        """Return a runner for the original extractor. It is in float32 where this one is in int8."""
        runtime = replace(self.runtime, precision="fp32") if self.precision == "int8" else self.runtime
        return ExtractorRunner(self._original, self.required_features, runtime)


def select_precision(
    extractor: Extractor,
    required_features: Collection[str],
    pixels: np.ndarray,
    runtime: TorchRuntime,
    int8_by_default: bool = True,
) -> ExtractorRunner:
    """Return a `QuantizedRunner` if int8 is allowed and works on `pixels`, or else a runner for the original.

    Whether a guard keeps int8 by default is decided later, by `measure_agreement`.
    """
    is_explicit = runtime.precision == "int8"
    if not (is_explicit or (int8_by_default and runtime.precision == "auto")):
        return ExtractorRunner(extractor, required_features, runtime)
    try:
        if "images" in required_features:
            raise Int8UnsupportedError("a detector needs its gradients")
        runner = QuantizedRunner(extractor, required_features, runtime, pixels)
        if (deviation := runner.quantization_error) > _MAX_QUANTIZATION_ERROR:
            raise DemurError(f"quantization would change its features by {deviation:.1f} standard deviations")
    except DemurError as error:
        if is_explicit:
            raise DemurError(f"{format_option('precision', 'int8')} is unsupported for this model: {error}") from error
        level = logging.INFO if isinstance(error, Int8UnsupportedError) else logging.WARNING
        logger.log(level, "The model will run in floating point, which is slower than int8: %s", error)
        return ExtractorRunner(extractor, required_features, runtime)
    return runner


def compute_quantization_error(expected: Features, actual: Features) -> float:
    """Return the median RMS error of the feature that changes most, in standard deviations between images."""
    errors = [torch.zeros(())]
    for name, values in expected.items():
        std, rms_error = values.std(0, correction=0), (actual[name] - values).square().mean(0).sqrt()
        if (std > 0).any():
            errors.append((rms_error / std)[std > 0].median())
    return float(max(errors))


def select_low_confidence_rows(labeler: Labeler, held_out: HeldOutScores) -> np.ndarray:
    """Return the rows whose label is likeliest to change. A random sample has too few to show a loss of accuracy."""
    return np.argsort(labeler.compute_confidences(held_out.probabilities), kind="stable")[:_LOW_CONFIDENCE_IMAGE_COUNT]


def measure_agreement(
    outputs: Mapping[str, HeldOutScores],
    tables: Mapping[str, CalibrationTable],
    classes: Classes,
    settings: PolicySettings,
) -> Int8Agreement:
    """Return the agreement of the entries `int8` and `fp32`, from the rows that were scored in both."""
    samples = [rows for key in ("int8", "fp32") if (rows := outputs[key].measured_rows) is not None]
    int8, fp32 = (Policy(tables[key], classes, settings) for key in ("int8", "fp32"))
    return estimate_agreement(int8, fp32, reduce(np.intersect1d, samples))


def select_pilot_splits(splits: Splits) -> Splits | None:
    """Return the same splits of a few hundred images, or None if those would be over half of all."""
    fit_sets = splits.partitions or (splits.fit,)
    kept = [indices[: _PILOT_FIT_SIZE // len(fit_sets)] for indices in fit_sets]
    kept += [indices[:_PILOT_HELD_OUT_SIZE] for indices in (splits.tune, splits.calibrate)]
    pilot = splits.exclude(np.setdiff1d(splits.all_indices, np.concatenate(kept)))
    return pilot if 2 * len(pilot.all_indices) <= len(splits.all_indices) else None
