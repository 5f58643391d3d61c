"""Setting a guard's threshold on other in-distribution images, and rejecting a sample with selection bias."""

from dataclasses import replace

import numpy as np
import torch

from demur.calibration.feature_store import ExtractorRunner, FeatureStore, sample_features
from demur.calibration.screening import ScoringRule, extend_pixel_check, find_feature_outliers
from demur.calibration.tables import build_calibration_tables, list_other_runtimes
from demur.data.cleaning import clean_images
from demur.data.decoding import DecodedImages
from demur.data.patients import count_patients, sample_one_per_patient
from demur.data.splits import make_too_few_patients_error
from demur.decision.calibration_table import CalibrationTable
from demur.decision.conformal import count_required_patients
from demur.decision.criteria import PolicySettings
from demur.decision.policy import Policy
from demur.decision.records import mask_pixel_outliers
from demur.detectors.detector_set import DetectorSet
from demur.detectors.fitting import FoldModel, map_features
from demur.errors import DemurError, format_option
from demur.models.features import Features
from demur.models.runtime import TorchRuntime, use_ieee_float32
from demur.serialization.guard_state import GuardState
from demur.serialization.memory import FeatureSample
from demur.utils.console import format_percent

_SIGNIFICANCE_LEVEL = 0.01
_MAX_DEFERRAL_RATIO = 2  # relative to the guard's false-alarm rate
_MIN_FRACTION_BELOW_MEDIAN = 0.05
_UNSELECTED_QUANTILE = 0.8  # nobody selects an image with a lower score for review


def recalibrate(
    state: GuardState, images: DecodedImages, settings: PolicySettings, runtime: TorchRuntime, random_sample: bool
) -> tuple[GuardState, FeatureSample]:
    """Return the state calibrated on `images`, and the memory's sample of those images."""
    extractor, classes, detector_set = state.classifier.extractor, state.classifier.classes, state.detector_set
    labels = classes.encode(images.labels)
    cleaned, min_patients = clean_images(images, labels), count_required_patients(settings.false_alarm)
    order, patients = cleaned.shuffled_indices, cleaned.patients
    if (patient_count := count_patients(patients[order])) < min_patients:
        raise make_too_few_patients_error(min_patients, patient_count, len(order), "to calibrate on")
    with use_ieee_float32(runtime.get_device()):
        runner = ExtractorRunner(extractor, detector_set.required_features | {"pooled_features"}, runtime)
        store = FeatureStore(runner, images, order, labels, "Calibrating")
        indices = order[~np.isin(order, find_feature_outliers(store, order, detector_set.model_spec))]
        other_runtimes = list_other_runtimes(extractor, runtime)
        tables = build_calibration_tables(store, [FoldModel(detector_set, indices)], patients, other_runtimes)
        shared_key = next(key for key in tables if key in state.calibration)
        old_policy = Policy(state.calibration[shared_key], classes, PolicySettings(state.settings.false_alarm))
        new_policy = Policy(tables[shared_key], classes, PolicySettings(settings.false_alarm))
        old_rule = ScoringRule(state.detector_set, old_policy, state.pixel_check)
        is_shifted = _has_excess_deferrals(old_policy, new_policy)
        if is_shifted and not random_sample and _has_selection_bias(old_policy, new_policy):
            fails_old_check = store.find_pixel_outliers(indices, state.pixel_check)
            raise _make_selection_bias_error(old_policy, mask_pixel_outliers(new_policy.id_scores, fails_old_check))
        if detector_set.exemplar_scorer:
            detector_set = _recalibrate_exemplars(detector_set, store, indices, tables[store.precision_key])
            tables = build_calibration_tables(store, [FoldModel(detector_set, indices)], patients, other_runtimes)
        new_rule = ScoringRule(detector_set, Policy(tables[store.precision_key], classes, new_policy.settings), None)
        pixel_check = extend_pixel_check(store, indices, old_rule, new_rule, is_shifted)
    history = {**state.history, "recalibrated": True}
    new_state = replace(
        state,
        calibration=tables,
        pixel_check=pixel_check,
        settings=settings,
        history=history,
        exemplar_scorer=detector_set.exemplar_scorer,
    )
    return new_state, sample_features(store, indices, patients, detector_set)


def _recalibrate_exemplars(
    detector_set: DetectorSet, store: FeatureStore, indices: np.ndarray, table: CalibrationTable
) -> DetectorSet:
    """Return `detector_set` with the exemplars' fraction of the false alarms set on the images of `table`."""
    scorer = detector_set.exemplar_scorer
    assert scorer is not None

    def compute_cosines(features: Features) -> Features:
        return {"cosines": detector_set.lda.compute_embeddings(features["pooled_features"].cpu()) @ scorer.centroids.T}

    cosines = map_features(store, indices, ["pooled_features"], compute_cosines)["cosines"]
    return replace(detector_set, exemplar_scorer=scorer.recalibrate(torch.tensor(table.scores[:, -1]), cosines))


def _make_selection_bias_error(old: Policy, new_scores: np.ndarray) -> DemurError:
    new_rate, old_rate = (format_percent(np.mean(scores > old.threshold)) for scores in (new_scores, old.id_scores))
    return DemurError(
        "these images appear to be selected for high scores, as deferred cases are, and a threshold set on them would "
        f"accept new diseases. The old guard finds {new_rate}% of them out-of-distribution, and {old_rate}% of its own "
        "calibration images. If they are a random sample of the in-distribution images to come, such as a new site's, "
        f"pass {format_option('random_sample', True)}"
    )


def _sample_scores(policy: Policy) -> np.ndarray:
    return sample_one_per_patient(policy.id_scores, policy.table.patient)


def _has_excess_deferrals(old: Policy, new: Policy) -> bool:
    """Return whether the old policy defers significantly more new images than old ones, and far above its rate."""
    from scipy import stats

    old_scores, new_scores = _sample_scores(old), _sample_scores(new)
    new_count, old_count = (int(np.sum(scores > old.threshold)) for scores in (new_scores, old_scores))
    contingency_table = [[new_count, len(new_scores) - new_count], [old_count, len(old_scores) - old_count]]
    is_excessive = new_count > _MAX_DEFERRAL_RATIO * old.settings.false_alarm * len(new_scores)
    return is_excessive and bool(stats.fisher_exact(contingency_table, "greater").pvalue < _SIGNIFICANCE_LEVEL)


def _has_selection_bias(old: Policy, new: Policy) -> bool:
    """Return whether an excess of deferrals among the new images comes without a shift of the whole sample.

    At a different site, the low scores rise too, and yet some remain below the old median. If deferred cases were
    selected, or added to other images, one of the two does not hold.
    """
    from scipy import stats

    old_scores, new_scores = _sample_scores(old), _sample_scores(new)
    if np.mean(new_scores < np.median(old_scores)) < _MIN_FRACTION_BELOW_MEDIAN:
        return True
    cutoff = np.quantile(old_scores, _UNSELECTED_QUANTILE)
    test = stats.mannwhitneyu(new_scores[new_scores <= cutoff], old_scores[old_scores <= cutoff], alternative="greater")
    return bool(test.pvalue >= _SIGNIFICANCE_LEVEL)
