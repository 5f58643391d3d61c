"""From an extractor and prepared data to a guard: one pass, then screening, fitting, tuning and calibration."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from demur.calibration.agreement import MAX_CHANGE_RATE, Int8Agreement, format_agreement
from demur.calibration.feature_store import ExtractorRunner, FeatureStore, sample_features
from demur.calibration.screening import find_feature_outliers, fit_pixel_check
from demur.calibration.tables import build_table, list_other_runtimes, score_in_precisions, select_calibration_models
from demur.data.classes import NO_SINGLE_CLASS, Classes
from demur.data.splits import Splits
from demur.decision.calibration_table import CalibrationTable
from demur.decision.criteria import PolicySettings
from demur.decision.labeling import Labeler
from demur.detectors.fitting import FitResult, FitSpec, fit_detectors
from demur.detectors.registry import select_detectors
from demur.errors import DemurError, format_option
from demur.fitting.options import FitOptions
from demur.fitting.precision import (
    INT8_CHECK_IMAGE_COUNT,
    QuantizedRunner,
    measure_agreement,
    select_low_confidence_rows,
    select_pilot_splits,
    select_precision,
)
from demur.fitting.prepare import PreparedData
from demur.guard import Guard
from demur.models.classifier import Classifier, ModelSpec
from demur.models.extractor import Extractor
from demur.options import parse_names
from demur.serialization.guard_state import GuardState
from demur.serialization.memory import Memory
from demur.utils.console import logger

_MAX_TUNING_OUTLIERS = 1000
# With a lower error, int8 is usually kept, and a pilot fit would only cost time.
_MIN_PILOT_QUANTIZATION_ERROR = 0.18


def build_fit_spec(
    extractor: Extractor, classes: Classes, options: FitOptions, *, has_cosine_classifier: bool
) -> FitSpec:
    """Return what to fit. It rejects detectors that the model cannot support, so call it before the long work."""
    model_spec = ModelSpec.from_extractor(extractor, classes, has_cosine_classifier)
    detector_types = select_detectors(parse_names(options.detectors), model_spec, options.tune_on is not None)
    return FitSpec(model_spec, detector_types, None if has_cosine_classifier else extractor.get_linear_head())


def create_runner(
    extractor: Extractor, fit_spec: FitSpec, prepared: PreparedData, options: FitOptions, is_user_model: bool = False
) -> ExtractorRunner:
    """Return a runner in the guard's precision, which defaults to `auto`, or to `fp32` around a user's model."""
    runtime = options.runtime.with_default_precision("fp32" if is_user_model else "auto")
    preprocessing, required_features = extractor.preprocessing, fit_spec.required_features
    if not preprocessing.is_image and runtime.precision == "int8":
        raise DemurError(
            f"{format_option('precision', 'int8')} is for networks that take 2-D images, not {preprocessing.form}s"
        )
    if preprocessing.is_image and (runtime.is_cpu or options.calibrate_all_precisions):
        pixels = prepared.images.read_pixels(prepared.splits.fit[:INT8_CHECK_IMAGE_COUNT])
        return select_precision(extractor, required_features, pixels, runtime, int8_by_default=not is_user_model)
    return ExtractorRunner(extractor, required_features, runtime)


def extract_features(runner: ExtractorRunner, fit_spec: FitSpec, prepared: PreparedData) -> tuple[FeatureStore, Splits]:
    """Return the features of the ID images, and the splits without the outliers that those features reveal."""
    splits, order = prepared.splits, prepared.cleaned.shuffled_indices
    order = order[np.isin(order, splits.all_indices)]
    store = FeatureStore(runner, prepared.images, order, prepared.labels, "Running the model")
    # The calibration images are screened separately, since they may be from another site than the rest.
    subsets = order[~np.isin(order, splits.calibrate)], splits.calibrate
    outliers = [find_feature_outliers(store, indices, fit_spec.model_spec) for indices in subsets]
    return store, splits.exclude(np.concatenate(outliers))


class _CalibratedFit(NamedTuple):
    """Fitted detectors with a calibration table for each precision. `agreement` is None without an int8 graph."""

    store: FeatureStore
    splits: Splits
    result: FitResult
    tables: dict[str, CalibrationTable]
    agreement: Int8Agreement | None


def _fit_and_calibrate(
    runner: ExtractorRunner, fit_spec: FitSpec, prepared: PreparedData, options: FitOptions, patients: np.ndarray
) -> _CalibratedFit:
    store, splits = extract_features(runner, fit_spec, prepared)
    result = fit_detectors(fit_spec, store, splits, _extract_outlier_features(runner, prepared))
    other_runtimes = list_other_runtimes(runner.extractor, runner.runtime) if options.calibrate_all_precisions else []
    select_rows = None
    if runner.extractor.int8_graph:
        other_runtimes = other_runtimes or [replace(runner.runtime, precision="fp32")]
        select_rows = partial(select_low_confidence_rows, Labeler(prepared.classes, options.policy.finding_thresholds))
    fold_models = select_calibration_models(result, splits)
    outputs = score_in_precisions(store, fold_models, other_runtimes, result.double_folds, select_rows)
    tables = {key: build_table(store, held_out, patients) for key, held_out in outputs.items()}
    agreement = measure_agreement(outputs, tables, prepared.classes, options.policy) if "int8" in tables else None
    return _CalibratedFit(store, splits, result, tables, agreement)


def _run_pilot(
    runner: QuantizedRunner, fit_spec: FitSpec, prepared: PreparedData, options: FitOptions
) -> Int8Agreement | None:
    """Return the agreement of a fit on a few hundred images if it rules int8 out, which saves a pass over all."""
    splits = select_pilot_splits(prepared.splits)
    if splits is None or runner.precision != "int8" or runner.quantization_error < _MIN_PILOT_QUANTIZATION_ERROR:
        return None
    # So few images may not support the user's settings or grouping.
    options = replace(options, policy=PolicySettings(), calibrate_all_precisions=False)
    patients = np.arange(len(prepared.images))
    try:
        agreement = _fit_and_calibrate(runner, fit_spec, replace(prepared, splits=splits), options, patients).agreement
    except DemurError as error:
        logger.debug("The pilot fit failed, so the full fit decides on int8: %s", error)
        return None
    return agreement if agreement and agreement.decisions.low > MAX_CHANGE_RATE else None


def _fit_in_final_precision(
    runner: ExtractorRunner, fit_spec: FitSpec, prepared: PreparedData, options: FitOptions
) -> tuple[ExtractorRunner, _CalibratedFit]:
    """Return the fit with `runner` or, if int8 was not requested and disagrees with float32, one without int8."""
    fit_with = partial(
        _fit_and_calibrate, fit_spec=fit_spec, prepared=prepared, options=options, patients=prepared.cleaned.patients
    )
    if not isinstance(runner, QuantizedRunner):
        return runner, fit_with(runner)
    is_explicit, fit = runner.runtime.precision == "int8", None
    agreement = None if is_explicit else _run_pilot(runner, fit_spec, prepared, options)
    if agreement is None:
        fit = fit_with(runner)
        agreement = fit.agreement
        assert agreement is not None
        if is_explicit or agreement.is_sufficient:
            level = logging.INFO if agreement.is_sufficient else logging.WARNING
            logger.log(level, "The guard keeps int8: %s", format_agreement(agreement.to_history()))
            return runner, fit
    source = "" if fit else " in a pilot fit,"
    logger.info("The guard will not use int8:%s %s", source, format_agreement(agreement.to_history()))
    unquantized = runner.create_unquantized()
    if fit is None or runner.precision == "int8":
        fit = None  # releases its features
        return unquantized, fit_with(unquantized)._replace(agreement=agreement)
    return unquantized, fit._replace(tables={key: table for key, table in fit.tables.items() if key != "int8"})


def assemble_guard(
    runner: ExtractorRunner, fit_spec: FitSpec, prepared: PreparedData, options: FitOptions, history: Mapping[str, Any]
) -> Guard:
    """Return a fitted and calibrated guard with its memory. `history` is added to the guard's record of its origin."""
    runner, (store, splits, fit_result, tables, agreement) = _fit_in_final_precision(
        runner, fit_spec, prepared, options
    )
    extractor, runtime, detector_set = runner.extractor, runner.runtime, fit_result.detector_set
    classes, patients = prepared.classes, prepared.cleaned.patients
    table = tables[store.precision_key]
    pixel_check = fit_pixel_check(store, splits.all_indices, detector_set, table, classes, options.policy)
    excluded_counts = dict(prepared.cleaned.excluded_counts)
    excluded_counts["junk"] += len(prepared.splits.all_indices) - len(splits.all_indices)
    has_own_classifier = fit_spec.model_spec.has_cosine_classifier or "epochs" in history
    history = {
        "demur": version("demur"),
        **history,
        "seed": options.seed,
        "images": {"fit": len(splits.fit), "tune": len(splits.tune), "calibrate": len(splits.calibrate)},
        "images_by_class": _count_by_class(prepared, splits.fit) if has_own_classifier else {},
        "folds": len(splits.partitions),
        "left_out": excluded_counts,
        **({"int8_agreement": agreement.to_history()} if agreement else {}),
    }
    classifier, precision = Classifier(extractor, detector_set.heads, classes), str(runtime.precision)
    state = GuardState(classifier, detector_set.detectors, pixel_check, tables, options.policy, precision, history)
    fitting, tuning, calibration = (
        sample_features(store, indices, patients, detector_set)
        for indices in (splits.fit, splits.tune, splits.calibrate)
    )
    return Guard.from_state(state, Memory(fit_result.discriminant_statistics["moments"], fitting, tuning, calibration))


def _count_by_class(prepared: PreparedData, indices: np.ndarray) -> dict[str, int]:
    counts = np.bincount(prepared.labels[indices], minlength=len(prepared.classes))
    return dict(zip(prepared.classes.names, counts.tolist(), strict=True))


def _extract_outlier_features(runner: ExtractorRunner, prepared: PreparedData) -> FeatureStore | None:
    if prepared.outliers is None:
        return None
    order = np.random.default_rng(0).permutation(len(prepared.outliers))
    labels = np.full(len(order), NO_SINGLE_CLASS)
    return FeatureStore(runner, prepared.outliers, order[:_MAX_TUNING_OUTLIERS], labels, "Reading outliers")
