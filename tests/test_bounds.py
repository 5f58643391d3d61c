"""The error bound, the class-conditional rate and the prediction sets: by simulation, and through each interface."""

import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from scipy.stats import beta

import demur
from benchmarks.simulation import CLASSES, simulate_calibration_table
from demur import DemurError
from demur.decision.criteria import LearnThenTest, PolicySettings
from demur.decision.policy import Policy
from demur.guard import get_predictor
from demur.server.app import create_app


@pytest.fixture(scope="module")
def population():
    return simulate_calibration_table(60_000, 1, np.random.default_rng(1)).aggregate("image", 0, 3)


@pytest.mark.parametrize(("patient_count", "images_per_patient"), [(400, 1), (2000, 1), (250, 20), (300, "unequal")])
def test_error_bound_fails_in_at_most_a_tenth_of_calibrations(patient_count, images_per_patient, population):
    rng, error_rates, coverages = np.random.default_rng(0), [], []
    is_error = population.probabilities.argmax(1) != population.labels
    for _ in range(100):
        image_counts = images_per_patient
        if images_per_patient == "unequal":
            image_counts = 1 + rng.lognormal(1, 1, patient_count).astype(int)
        table = simulate_calibration_table(patient_count, image_counts, rng)
        try:
            policy = Policy(table, CLASSES, PolicySettings(max_error=0.06))
        except DemurError:
            continue
        is_accepted = policy.compute_accept_mask(population.score_batch)
        error_rates.append(is_error[is_accepted].mean())
        coverages.append(is_accepted.mean())
    assert is_error.mean() > 0.09
    assert np.sum(np.array(error_rates) > 0.06) <= 10
    assert len(coverages) > 30
    assert np.mean(coverages) > 0.5


def test_error_bound_equals_clopper_pearson_for_independent_images():
    units = simulate_calibration_table(100, 1, np.random.default_rng(0), separation=9).aggregate("image", 0, 3)
    assert LearnThenTest(units).find_min_error_bound() == pytest.approx(beta.ppf(0.9, 1, 100), abs=0.001)


def test_unsupported_max_error_reports_lowest_supported_value():
    table = simulate_calibration_table(150, 1, np.random.default_rng(0))
    with pytest.raises(DemurError, match=r"cannot support max_error=0\.01.*lowest") as error:
        Policy(table, CLASSES, PolicySettings(max_error=0.01))
    min_error_bound = float(str(error.value).split()[-1])
    assert len(Policy(table, CLASSES, PolicySettings(max_error=min_error_bound)).criteria) == 2
    with pytest.raises(DemurError, match="cannot support"):
        Policy(table, CLASSES, PolicySettings(max_error=0.9 * min_error_bound))


@pytest.mark.parametrize(("patient_count", "images_per_patient"), [(200, 1), (1500, 1), (200, 10)])
def test_per_class_false_alarm_rate_and_prediction_set_coverage(patient_count, images_per_patient, population):
    rng, deferral_rates, coverages = np.random.default_rng(0), {False: [], True: []}, {False: [], True: []}
    true_class_probabilities = population.probabilities[np.arange(len(population.labels)), population.labels]
    is_correct = population.probabilities.argmax(1) == population.labels

    def average_by_class(mask):
        return np.bincount(population.labels, mask) / np.bincount(population.labels)

    for _ in range(100):
        table = simulate_calibration_table(patient_count, images_per_patient, rng)
        for per_class in (False, True):
            policy = Policy(table, CLASSES, PolicySettings(per_class=per_class), with_candidates=True)
            deferral_rates[per_class].append(average_by_class(~policy.compute_accept_mask(population.score_batch)))
            thresholds = np.broadcast_to(policy._get_rule(1).prediction_sets.min_probabilities, 3)[population.labels]
            coverages[per_class].append(average_by_class(is_correct | (true_class_probabilities >= thresholds)))
    assert np.mean(deferral_rates[False], 0).max() > 0.15
    assert (np.mean(deferral_rates[True], 0) <= 0.055).all()
    assert (np.mean(deferral_rates[True], 0) >= 0.015).all()
    assert 0.945 <= np.mean(coverages[False], 0) @ [0.5, 0.3, 0.2] <= 0.97
    assert (np.mean(coverages[True], 0) >= 0.945).all()


def test_per_class_error_lists_classes_with_too_few_patients():
    with pytest.raises(DemurError, match=r"(?s)19 independent patients of each class.*c: "):
        Policy(simulate_calibration_table(50, 9, np.random.default_rng(0)), CLASSES, PolicySettings(per_class=True))


@pytest.fixture(scope="module")
def overlapping_classes(cell_images, tmp_path_factory):
    """A directory with train.csv and test.csv, in which a third of the `round` cells have the label `spherical`."""
    directory = tmp_path_factory.mktemp("overlapping")
    for name, splits in (("train", ("train", "val")), ("test", ("test",))):
        paths = [path for split in splits for path in sorted((cell_images / split).glob("*/*"))]
        table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
        table.loc[(table["label"] == "round") & (table.index % 3 == 0), "label"] = "spherical"
        table.to_csv(directory / f"{name}.csv", index=False)
    return directory


def test_decision_settings_apply_from_fit_to_onnx_export(run_cli, overlapping_classes, tmp_path):
    guard_path, test_csv = tmp_path / "guard", overlapping_classes / "test.csv"
    options = ["--backbone", "test_resnet", "--weights", "none", "--size", 32, "--precision", "fp32"]
    fit = run_cli(
        "fit", overlapping_classes / "train.csv", "-o", guard_path, "--max-error", 0.05, "--per-class", *options
    )
    assert all(text in fit.stdout for text in ("Accuracy", "Wrong among those", "--max-error", "class mix"))
    info = json.loads(run_cli("info", guard_path, "--json").stdout)
    assert (info["max_error"], info["per_class"]) == (0.05, True)

    def run_score(*options):
        return pd.read_csv(io.StringIO(run_cli("score", guard_path, test_csv, *options).stdout))

    table, unbounded = run_score("--probabilities", "--candidates"), run_score("--max-error", 1, "--no-per-class")
    true_labels = pd.read_csv(test_csv)["label"]
    unsure_reasons = table["reason"][table["reason"].str.startswith("unsure", na=False)]
    assert set(unsure_reasons) <= {"unsure between round and spherical", "unsure between spherical and round"}
    assert len(unsure_reasons) > 10
    assert not unbounded["reason"].str.startswith("unsure", na=False).any()
    assert list(unbounded) == list(table)[:9]
    assert (table["label"] != true_labels)[(table["decision"] == "accept") & (true_labels != "spiked")].mean() < 0.1
    probabilities = table.filter(like="probability_")
    assert list(probabilities) == [f"probability_{name}" for name in info["classes"]]
    np.testing.assert_allclose(probabilities.max(axis=1), table["confidence"])
    assert table["candidates"][true_labels == "spherical"].str.contains("spherical").all()

    assert run_cli("export", guard_path, "-o", tmp_path / "guard.onnx").returncode == 0
    session, images = onnxruntime.InferenceSession(tmp_path / "guard.onnx"), list(map(Image.open, table["path"]))
    p_values, is_deferred = session.run(["p_value", "defer"], {"images": np.stack(images)})
    assert is_deferred.tolist() == (table["decision"] == "defer").tolist()
    np.testing.assert_allclose(p_values, table["p_value"], atol=0.03)


def test_max_error_applies_to_trained_and_user_models(fit_user_model_guard, cell_images, tiny_backbone_options):
    options = tiny_backbone_options | {"epochs": 6, "learning_rate": 0.01, "calibrate_on": cell_images / "val"}
    for guard in (demur.train(cell_images / "train", max_error=0.2, **options), fit_user_model_guard(max_error=0.1)):
        summary = guard.summary()
        assert len(get_predictor(guard).create_job().policy.criteria) == 2
        assert summary["error_when_accepted"] <= summary["max_error"] < 1


def test_calibration_summary_predicts_test_metrics(overlapping_classes, tiny_backbone_options, tmp_path):
    table = pd.read_csv(overlapping_classes / "train.csv")
    table.loc[:3, "label"] = "rare"
    table.to_csv(tmp_path / "train.csv", index=False)
    guard = demur.fit(tmp_path / "train.csv", **tiny_backbone_options)
    summary = guard.summary()
    low, high = summary["accuracy_interval"]
    assert low - 0.05 < demur.evaluate(guard, overlapping_classes / "test.csv")["accuracy"] < high + 0.05
    assert summary["accepted"] == pytest.approx(0.95, abs=0.01)
    assert "rare" in summary["too_small"]
    assert not {"granular", "lobed"} & set(summary["too_small"])
    coverages = [row["accepted"] for row in summary["with_max_error"]]
    assert coverages == sorted(coverages, reverse=True)


def test_options_that_need_labels_are_rejected_without_them(guard, cell_images):
    unlabeled_guard = guard.calibrate(cell_images / "val", unlabelled=True)
    assert "accuracy is not known" in str(unlabeled_guard.summary())
    for keyword, value in (("max_error", 0.1), ("per_class", True), ("candidates", True)):
        with pytest.raises(DemurError, match=f"{keyword}=.*true classes"):
            unlabeled_guard.score(cell_images / "test", **{keyword: value})


def test_max_error_above_one_is_rejected(guard, cell_images):
    with pytest.raises(DemurError, match="is 5; expected a rate"):
        guard.score(cell_images / "test", max_error=5)


def test_infeasible_settings_are_rejected_before_fitting(cell_images, tiny_backbone_options, monkeypatch):
    monkeypatch.setattr("demur.fitting.fit.assemble_guard", None)
    with pytest.raises(DemurError, match=r"cannot support.*lowest supported value is 0\.02"):
        demur.fit(cell_images / "val", max_error=0.01, **tiny_backbone_options)
    with pytest.raises(DemurError, match="99 independent patients of each class"):
        demur.fit(cell_images / "val", per_class=True, false_alarm=0.01, **tiny_backbone_options)


def test_server_applies_max_error(overlapping_classes, tiny_backbone_options):
    guard = demur.fit(overlapping_classes / "train.csv", **tiny_backbone_options)
    paths = pd.read_csv(overlapping_classes / "test.csv")["path"]
    client = TestClient(create_app(get_predictor(guard), keywords={"max_error": 0.05}), base_url="http://127.0.0.1")
    uploads = [("files", (path, Path(path).read_bytes())) for path in paths]
    table = pd.DataFrame(client.post("/score?candidates=true&probabilities=true", files=uploads).json())
    expected = guard.score(paths, max_error=0.05, candidates=True, probabilities=True)
    assert list(table) == list(expected)
    assert table[["reason", "candidates"]].values.tolist() == expected[["reason", "candidates"]].values.tolist()
    assert table["reason"].str.startswith("unsure").any()
