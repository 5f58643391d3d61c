"""The default precision is int8 only where its decisions, labels and accuracy are those of float32."""

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

import demur
from demur.calibration.agreement import MAX_CHANGE_RATE, estimate_agreement
from demur.calibration.feature_store import ExtractorRunner
from demur.calibration.score_shift import sample_by_rank, shift_scores
from demur.data.classes import Classes
from demur.decision.calibration_table import CalibrationTable
from demur.decision.criteria import PolicySettings
from demur.decision.policy import Policy
from demur.demo import synthetic
from demur.models.torch.onnx_export import Int8Session


def sample_outputs(rng, count, score_noise, logit_noise, multi_label=False):
    """Return true labels, and the (scores, probabilities) of int8 and of float32, whose scores are 0.3 higher."""
    labels, scores = rng.integers(3, size=count), rng.gumbel(size=(count, 1))
    logits = rng.normal(size=(count, 3)) + 2.5 * np.eye(3)[labels] - 1
    activate = expit if multi_label else lambda values: softmax(values, 1)
    # As in a real network, confident images have more noise.
    margins = np.abs(logits).min(1) if multi_label else np.diff(np.sort(logits))[:, -1]
    noisy_logits = logits + logit_noise * (1 + margins[:, None]) * rng.normal(size=logits.shape)
    fp32_scores = scores + 0.3 + score_noise * rng.normal(size=scores.shape)
    return labels, (scores, activate(noisy_logits)), (fp32_scores, activate(logits))


def build_policies(labels, int8, fp32, multi_label=False, sample_size=64):
    """Return both policies as `fit` builds them, with float32 outputs for a sample only, and that sample's rows."""
    rows, ids = sample_by_rank(int8[0][:, 0], sample_size), np.arange(len(labels))
    probabilities = int8[1].copy()
    probabilities[rows] = fp32[1][rows]
    outputs = int8, (shift_scores(int8[0], rows, fp32[0][rows]), probabilities)
    tables = [CalibrationTable(scores.astype(np.float32), ids, ids, ids, values, labels) for scores, values in outputs]
    classes = Classes(("a", "b", "c"), multi_label=multi_label)
    return *(Policy(table, classes, PolicySettings()) for table in tables), rows


@pytest.mark.parametrize(
    ("score_noise", "logit_noise", "multi_label", "is_sufficient"),
    [(0.1, 0.03, False, True), (0.5, 0.03, False, False), (0.1, 0.4, False, False), (0.1, 0.1, True, False)],
)
def test_estimates_match_the_population(score_noise, logit_noise, multi_label, is_sufficient):
    rng, noise = np.random.default_rng(0), (score_noise, logit_noise, multi_label)
    _, (int8_scores, int8_probabilities), (fp32_scores, fp32_probabilities) = sample_outputs(rng, 200_000, *noise)
    if multi_label:
        label_rate = ((int8_probabilities > 0.5) != (fp32_probabilities > 0.5)).any(1).mean()
    else:
        label_rate = np.mean(int8_probabilities.argmax(1) != fp32_probabilities.argmax(1))
    estimates, decision_rates = [], []
    for _ in range(10):
        int8, fp32, rows = build_policies(*sample_outputs(rng, 1000, *noise), multi_label)
        estimates.append(estimate_agreement(int8, fp32, rows))
        id_rate, ood_rate = (
            np.mean((int8_scores + offset > int8.threshold) != (fp32_scores + offset > fp32.threshold))
            for offset in (0, int8.threshold - np.median(int8_scores))
        )
        decision_rates.append(0.75 * id_rate + 0.25 * ood_rate)
    for name, expected in (("decisions", decision_rates), ("labels", label_rate)):
        rates, _, upper_bounds = np.transpose([getattr(estimate, name) for estimate in estimates])
        assert rates.mean() == pytest.approx(np.mean(expected), rel=0.25)
        assert (upper_bounds >= expected).sum() >= 8
    assert [estimate.is_sufficient for estimate in estimates] == [is_sufficient] * 10


def test_inaccurate_classifier_may_change_more_labels():
    rng = np.random.default_rng(0)
    labels, *outputs = sample_outputs(rng, 1000, 0.1, 0.2)
    noisy_labels = np.where(rng.random(1000) < 0.3, rng.integers(3, size=1000), labels)
    accurate, inaccurate = (estimate_agreement(*build_policies(values, *outputs)) for values in (labels, noisy_labels))
    assert inaccurate.error_rate == np.mean(outputs[0][1].argmax(1) != noisy_labels)
    assert accurate.labels == inaccurate.labels
    assert (accurate.is_sufficient, inaccurate.is_sufficient) == (False, True)


def test_few_images_without_a_change_are_not_sufficient():
    agreement = estimate_agreement(*build_policies(*sample_outputs(np.random.default_rng(0), 30, 0, 0)))
    assert agreement.labels.rate == 0
    assert not agreement.is_sufficient


@pytest.mark.parametrize(("lost_count", "gained_count", "is_sufficient"), [(6, 0, False), (3, 3, True), (0, 6, True)])
def test_loss_of_accuracy_is_not_sufficient(lost_count, gained_count, is_sufficient):
    labels, scores = np.zeros(1000, int), np.random.default_rng(0).gumbel(size=(1000, 1))
    int8, fp32 = np.tile([0.9, 0.09, 0.01], (2, 1000, 1))
    for index in range(lost_count + gained_count):
        correct, wrong = (fp32, int8) if index < lost_count else (int8, fp32)
        correct[index], wrong[index] = (0.5, 0.49, 0.01), (0.49, 0.5, 0.01)
    agreement = estimate_agreement(*build_policies(labels, (scores, int8), (scores, fp32), sample_size=1000))
    assert (agreement.lost_count, agreement.gained_count) == (lost_count, gained_count)
    assert agreement.labels.high < MAX_CHANGE_RATE
    assert agreement.is_sufficient == is_sufficient


@pytest.fixture(scope="module")
def training_images(tmp_path_factory):
    return synthetic.write_images(tmp_path_factory.mktemp("train"), synthetic.ID_CLASSES, 200, 0, size=32)


@pytest.fixture
def fit_guard(training_images, tiny_backbone_options):
    return lambda precision=None: demur.fit(
        training_images, **tiny_backbone_options | {"precision": precision, "device": "cpu"}
    )


@pytest.fixture
def image_counts(monkeypatch):
    """The number of images that the extractor has run on, by precision."""
    counts, run_model = {"int8": 0, "fp32": 0, "bf16": 0}, ExtractorRunner._run_model

    def count_images(runner, pixels):
        counts[runner.precision] += len(pixels)
        return run_model(runner, pixels)

    monkeypatch.setattr(ExtractorRunner, "_run_model", count_images)
    return counts


@pytest.fixture
def coarse_int8(monkeypatch):
    """Add noise to the int8 features, too little for the check of the median feature to reject them."""
    forward = Int8Session.forward

    def add_noise(session, batch):
        features = forward(session, batch)
        return {name: values + 0.35 * values.std(0) * torch.randn_like(values) for name, values in features.items()}

    monkeypatch.setattr(Int8Session, "forward", add_noise)


def test_default_keeps_accurate_int8_without_a_second_pass(fit_guard, image_counts, cell_images):
    guard = fit_guard()
    assert image_counts["int8"] == 600
    assert image_counts["fp32"] < 150
    int8_rows, fp32_rows = (guard.score(cell_images / "test", device="cpu", precision=name) for name in (None, "fp32"))
    assert not int8_rows["score"].equals(fp32_rows["score"])
    assert (int8_rows["decision"] != fp32_rows["decision"]).mean() <= MAX_CHANGE_RATE
    assert 0 < guard.info()["history"]["int8_agreement"]["changed_decisions"] < MAX_CHANGE_RATE


@pytest.mark.usefixtures("coarse_int8")
@pytest.mark.parametrize("has_pilot", [True, False])
def test_default_falls_back_to_the_float32_guard(has_pilot, fit_guard, image_counts, monkeypatch):
    if not has_pilot:
        monkeypatch.setattr("demur.fitting.assemble._MIN_PILOT_QUANTIZATION_ERROR", np.inf)
    guard = fit_guard()
    assert image_counts["int8"] < 300 if has_pilot else image_counts["int8"] == 600
    assert guard.id == fit_guard("fp32").id
    assert guard.info()["history"]["int8_agreement"]["changed_decisions"] > MAX_CHANGE_RATE


@pytest.mark.usefixtures("coarse_int8")
def test_explicit_int8_is_kept_with_its_agreement(fit_guard, caplog):
    guard = fit_guard("int8")
    assert next(iter(guard.state.calibration)) == "int8"
    rate = guard.info()["history"]["int8_agreement"]["changed_decisions"]
    assert rate > MAX_CHANGE_RATE
    assert f"int8 changes about {rate:.1%}" in caplog.text
