"""The policy: the only code that turns scores and probabilities into decisions."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from demur.data.classes import Classes
from demur.data.decoding import iter_batches
from demur.decision.aggregation import aggregate_frames, find_similar_length_units, pool_probabilities
from demur.decision.calibration_table import AGGREGATION_UNITS, CalibrationTable, CalibrationUnits
from demur.decision.conformal import ConformalPValues, PredictionSets, count_required_patients, fit_class_conditional
from demur.decision.criteria import ConfidenceCriterion, Criterion, CriterionContext, OODCriterion, PolicySettings
from demur.decision.labeling import Labeler
from demur.decision.records import PRIMARY_DETECTOR, Decision, FramePrediction, ScoreBatch, ScoredFrame
from demur.errors import DemurError, check_choice, describe_exception, format_command, format_option

# A new reason to defer is a subclass of `Criterion` and an entry here. The first that an image fails gives its reason.
CRITERIA: list[type[Criterion]] = [OODCriterion, ConfidenceCriterion]


class DecisionRule(NamedTuple):
    """The p-values, criteria and prediction sets that are calibrated on one subset of the calibration units."""

    conformal: ConformalPValues
    criteria: list[Criterion]
    prediction_sets: PredictionSets | None


class Policy:
    """The criteria that `settings` enable, calibrated on `table`. An image is accepted if it passes all of them.

    `per` is the aggregation unit. Another `detector_index` gives the decisions with that detector as the primary one.
    """

    def __init__(
        self,
        table: CalibrationTable,
        classes: Classes,
        settings: PolicySettings,
        per: str = "image",
        detector_index: int = PRIMARY_DETECTOR,
        with_candidates: bool = False,
    ) -> None:
        check_choice(format_option("per"), per, AGGREGATION_UNITS)
        self.table, self.classes, self.settings, self.per = table, classes, settings, per
        self.detector_index, self.with_candidates = detector_index, with_candidates
        self.labeler = Labeler(classes, settings.finding_thresholds)
        self.calibration_units = table.aggregate(per, detector_index, len(classes))
        rule = self._calibrate_rule(self.calibration_units)
        self.conformal, self.criteria = rule.conformal, rule.criteria
        self._rules_by_frame_count: dict[int, DecisionRule | str] = {1: rule} if per == "image" else {}

    def _calibrate_rule(self, units: CalibrationUnits) -> DecisionRule:
        rate, per_class = self.settings.false_alarm, self.settings.per_class
        if per_class:
            conformal = fit_class_conditional(units, self.classes, rate)
        else:
            conformal = ConformalPValues.from_scores(units.scores, units.independent_groups)
        criteria, passed = [], units
        for criterion_type in CRITERIA:
            context = CriterionContext(self.settings, passed, conformal, self.classes)
            if criterion := criterion_type.from_context(context):
                criteria.append(criterion)
                passed = passed.select(criterion.compute_pass_mask(passed.score_batch))
        sets = PredictionSets.from_calibration(units, self.classes, rate, per_class) if self.with_candidates else None
        return DecisionRule(conformal, criteria, sets)

    def _get_rule(self, frame_count: int) -> DecisionRule | str:
        """Return the rule for units of `frame_count` frames, or an error message if the calibration supports none.

        The maximum score grows with the number of frames, so only units of a similar length are exchangeable.
        """
        if frame_count not in self._rules_by_frame_count:
            units, required_count = self.calibration_units, count_required_patients(self.settings.false_alarm)
            mask = find_similar_length_units(frame_count, units.frame_counts, units.independent_groups, required_count)
            try:
                rule = self._format_too_long(frame_count) if mask is None else self._calibrate_rule(units.select(mask))
            except DemurError as error:
                rule = f"among calibration scans of about {frame_count} frames, {describe_exception(error)}"
            self._rules_by_frame_count[frame_count] = rule
        return self._rules_by_frame_count[frame_count]

    def _format_too_long(self, frame_count: int) -> str:
        unit_name = "files" if self.per == "file" else "series"
        median_count = round(np.median(self.calibration_units.frame_counts))
        calibration = "single images" if median_count == 1 else f"{unit_name} of about {median_count} frames"
        return (
            f"the guard was calibrated on {calibration}, so it cannot aggregate {frame_count} frames into one "
            f"decision; run {format_command('calibrate')} on in-distribution {unit_name} of that length"
        )

    def with_detector(self, detector_index: int) -> "Policy":
        """Return the policy of another detector. It has no `max_error`, which is set for the primary detector only."""
        if detector_index == self.detector_index:
            return self
        return Policy(self.table, self.classes, replace(self.settings, max_error=1), self.per, detector_index)

    @property
    def id_scores(self) -> np.ndarray:
        """The (N,) scores of the calibration images."""
        return self.table.scores[:, self.detector_index]

    @property
    def threshold(self) -> float:
        """The highest score, after class offsets, that counts as in-distribution."""
        return self.conformal.compute_threshold(self.settings.false_alarm)

    @property
    def is_decided_by_p_value(self) -> bool:
        """Whether an image is deferred exactly when its p-value is at most the false-alarm rate."""
        return [type(criterion) for criterion in self.criteria] == [OODCriterion]

    def make_score_batch(self, predictions: Sequence[FramePrediction]) -> ScoreBatch:
        scores = [prediction.get_effective_score(self.detector_index) for prediction in predictions]
        probabilities = np.array([prediction.probabilities for prediction in predictions], np.float32)
        return ScoreBatch(np.array(scores, np.float32), probabilities.reshape(len(predictions), len(self.classes)))

    def compute_accept_mask(self, batch: ScoreBatch) -> Any:
        """Return (N,) booleans for single images, as an array or as a tensor."""
        return reduce(operator.and_, (criterion.compute_pass_mask(batch) for criterion in self.criteria))

    def decide(self, frames: Iterable[ScoredFrame], batch_size: int = 256) -> Iterator[Decision]:
        """Yield a decision for each frame, file or series, in the order of `aggregate_frames`."""
        for units in iter_batches(aggregate_frames(frames, self.per, self.detector_index, self.classes), batch_size):
            decisions = {index: Decision(unit, "error", unit.error) for index, unit in enumerate(units) if unit.error}
            units_by_length: dict[int, dict[int, ScoredFrame]] = defaultdict(dict)
            for index, unit in enumerate(units):
                if not unit.error:
                    units_by_length[unit.frame_count][index] = unit
            for frame_count, group in units_by_length.items():
                decisions.update(zip(group, self._decide_units(list(group.values()), frame_count), strict=True))
            yield from (decisions[index] for index in range(len(units)))

    def _decide_units(self, units: Sequence[ScoredFrame], frame_count: int) -> Iterator[Decision]:
        if isinstance(rule := self._get_rule(frame_count), str):
            yield from (Decision(unit, "error", rule) for unit in units)
            return
        predictions = [unit.prediction for unit in units if unit.prediction is not None]
        batch = self.make_score_batch(predictions)
        pass_masks = np.column_stack([criterion.compute_pass_mask(batch) for criterion in rule.criteria]).tolist()
        p_values = rule.conformal.compute_p_values(rule.conformal.apply_class_offsets(batch)).tolist()
        labels, confidences = self._label_predictions(predictions)
        rows = zip(units, predictions, pass_masks, p_values, labels, confidences, strict=True)
        for unit, prediction, passed, p_value, label, confidence in rows:
            reason = "" if all(passed) else rule.criteria[passed.index(False)].format_reason(prediction)
            candidates = rule.prediction_sets.select_classes(prediction.probabilities) if rule.prediction_sets else ()
            yield Decision(unit, "accept" if all(passed) else "defer", reason, label, p_value, candidates, confidence)

    def _label_predictions(self, predictions: Sequence[FramePrediction]) -> tuple[list[str], list[float]]:
        probabilities = np.array([prediction.probabilities for prediction in predictions])
        return self.labeler.predict_labels(probabilities), self.labeler.compute_confidences(probabilities).tolist()

    def merge_decisions(self, decisions: Sequence[Decision]) -> Decision:
        """Return the most severe of `decisions`. For a multi-label model, it has the findings of them all."""
        worst = max(decisions, key=lambda decision: decision.severity)
        if worst.outcome == "error" or not self.classes.multi_label:
            return worst
        rows = [decision.prediction.probabilities for decision in decisions]
        prediction = replace(worst.prediction, probabilities=pool_probabilities(rows, self.classes))
        (label,), (confidence,) = self._label_predictions([prediction])
        scored_frame = replace(worst.scored_frame, prediction=prediction)
        return replace(worst, scored_frame=scored_frame, label=label, confidence=confidence)


def check_settings_supported(
    settings: PolicySettings, classes: Classes, labels: np.ndarray, patients: np.ndarray
) -> None:
    """Raise, before any fitting, if even a perfect model could not meet `settings` on these calibration images."""
    ids = np.arange(len(labels))
    scores = (ids / len(ids)).astype(np.float32)[:, None]
    one_hot = (labels[:, None] == np.arange(len(classes))).astype(np.float32)
    Policy(CalibrationTable(scores, ids, ids, patients, one_hot, labels), classes, settings)
