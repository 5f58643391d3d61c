"""The metrics of `evaluate`, the drift test, saliency maps and ONNX export."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from tiny_model import TinyCNN

import demur
from demur import DemurError
from demur.evaluation.drift import compute_drift_p_value, estimate_ood_fraction
from demur.guard import get_predictor


def test_metrics_match_scored_rows(run_cli, guard, guard_file, cell_images, tmp_path):
    table_path, json_path = tmp_path / "test.csv", tmp_path / "metrics.json"
    rows = guard.score(cell_images / "test")
    rows = rows.assign(dx=rows["path"].str.split("/").str[-2], site=["A", "B"] * 40)
    rows[["path", "dx", "site"]].to_csv(table_path, index=False)
    result = run_cli(
        "evaluate", guard_file, table_path, "--unknown", f"x={cell_images / 'foreign'}", "--json", json_path
    )
    metrics, is_novel = json.loads(json_path.read_text()), rows["dx"] == "spiked"
    id_rows = rows[~is_novel].assign(deferred=rows["decision"] == "defer", correct=rows["label"] == rows["dx"])
    assert metrics["balanced_accuracy"] == pytest.approx(id_rows.groupby("dx")["correct"].mean().mean())
    for subgroups, column in ((metrics["per_class"], "dx"), (metrics["per_column"]["site"], "site")):
        false_alarms = {value: subgroup["false_alarms"] for value, subgroup in subgroups.items()}
        assert false_alarms == id_rows.groupby(column)["deferred"].mean().to_dict()
    for name, detector_metrics in metrics["unknown"]["novel"]["detectors"].items():
        assert detector_metrics["auroc"] == pytest.approx(roc_auc_score(is_novel, rows[f"score_{name}"]))
    assert metrics["unknown"]["x"]["detectors"]["fusion"]["deferred"] == 1
    assert "gram-star" in result.stdout
    accepted = id_rows[~id_rows["deferred"]]
    assert {name: outcome["count"] for name, outcome in metrics["outcomes"]["known"].items()} == {
        "accepted_right": accepted["correct"].sum(),
        "accepted_wrong": (~accepted["correct"]).sum(),
        "deferred": id_rows["deferred"].sum(),
    }
    accepted_novel_count = (rows["decision"][is_novel] == "accept").sum()
    assert metrics["outcomes"]["unknown"]["novel"]["accepted"]["count"] == accepted_novel_count
    assert metrics["per_novel_class"]["spiked"]["auroc"] == pytest.approx(roc_auc_score(is_novel, rows["score"]))
    assert result.stdout.index("accepted and wrong") < result.stdout.index("Balanced accuracy")


def test_report_shows_the_settings_of_the_run(run_cli, guard_file, cell_images, tmp_path):
    options = "--false-alarm", 0.2, "--max-error", 0.3, "--per-class", "--per", "file", "--no-images"
    outputs = "--report", tmp_path / "report.html", "--json", tmp_path / "metrics.json"
    stdout = run_cli("evaluate", guard_file, cell_images / "test", *options, *outputs).stdout
    page = " ".join(re.sub(r"<[^>]*>", " ", (tmp_path / "report.html").read_text()).split())
    for text in (stdout, page):
        assert "at a set rate of 20% in each class" in text
        assert "at a bound of 30% " in text
        assert "AUROC (%)" in text
    for row in ("False-alarm rate 20% ", "Max error 30% ", "Per class each", "One decision for each file"):
        assert row in page
    settings = json.loads((tmp_path / "metrics.json").read_text())["settings"]
    assert settings == {"false_alarm": 0.2, "max_error": 0.3, "per_class": True, "per": "file", "precision": "fp32"}


@pytest.mark.parametrize(("calibration_size", "batch_size"), [(40, 3000), (256, 300), (336, 10)])
def test_drift_controls_type_i_error(calibration_size, batch_size):
    rng = np.random.default_rng(0)
    pairs = ((rng.gamma(2, size=calibration_size), rng.gamma(2, size=batch_size)) for _ in range(800))
    assert np.mean([compute_drift_p_value(*pair) <= 0.05 for pair in pairs]) <= 0.05


def test_drift_detects_ten_percent_contamination():
    rng = np.random.default_rng(0)
    pairs = [(rng.normal(size=256), np.r_[rng.normal(size=270), rng.normal(4, 1.5, 30)]) for _ in range(200)]
    assert np.mean([compute_drift_p_value(*pair) <= 0.05 for pair in pairs]) >= 0.95
    assert np.mean([estimate_ood_fraction(*pair) for pair in pairs]) == pytest.approx(0.1, abs=0.015)


def test_drift_counts_patients(run_cli, guard, guard_file, cell_images, tmp_path):
    assert run_cli("drift", guard_file, cell_images / "foreign", "--json", tmp_path / "drift.json").returncode == 0
    result = json.loads((tmp_path / "drift.json").read_text())
    assert (result["drifted"], result["patients"], result["unfamiliar_share"], len(result["worst"])) == (
        True,
        20,
        1,
        10,
    )
    paths = sorted(map(str, (cell_images / "foreign").glob("*/*")))
    pd.DataFrame({"path": paths, "patient_id": "one"}).to_csv(tmp_path / "one_patient.csv", index=False)
    result = demur.drift(guard, tmp_path / "one_patient.csv")
    assert (result["drifted"], result["patients"]) == (True, 1)


def test_drift_is_conclusively_false_on_id_batch(guard, cell_images):
    result = demur.drift(guard, cell_images / "val")
    assert result["drifted"] is False
    assert result["reason"] is None


@pytest.mark.parametrize(("detector", "min_hit_rate"), [("fusion", 0.8), ("gram-star", 0.55), ("mahalanobis", 0.8)])
def test_saliency_peaks_on_pasted_patch(detector, min_hit_rate, fit_user_model_guard, cell_images):
    """The hit rate by chance is 0.25. That of gram-star varies from 0.65 to 0.95 with the split."""
    images = np.stack([Image.open(path) for path in sorted((cell_images / "val").glob("*/*"))[::6]])
    corners = np.random.default_rng(0).integers(22, size=(len(images), 2))
    for image, (top, left) in zip(images, corners, strict=True):
        image[top : top + 10, left : left + 10] = 0, 255, 0
    maps = get_predictor(fit_user_model_guard(detectors=detector)).create_job().backend.compute_saliency(images)
    peaks = np.column_stack(np.unravel_index(maps.reshape(len(maps), -1).argmax(1), (32, 32)))
    assert (np.abs(peaks - corners - 4.5) <= 8).all(1).mean() >= min_hit_rate


@pytest.mark.parametrize("detector", ["energy", "odin", "gram"])
def test_explain_writes_one_map_per_row(detector, cell_images, tiny_backbone_options, tmp_path):
    guard = demur.fit(cell_images / "val", detectors=detector, **tiny_backbone_options | {"precision": "auto"})
    same_name_paths = [cell_images / "test" / label / "synthetic_000.png" for label in ("round", "lobed")]
    table = demur.explain(guard, [*same_name_paths, b"broken"], tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*.png")) == table["heat_map"][:2].tolist()
    assert table["decision"][2] == "error"


ONNX_RUNTIME_SCRIPT = """
import json, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
outputs = session.run(["probabilities", "p_value"], {"images": numpy.load(sys.argv[2])})
assert "torch" not in sys.modules
print(json.dumps([outputs[0].max(1).tolist(), outputs[1].tolist()]))
"""


@pytest.mark.parametrize("model_kind", ["transformer", "trained grayscale", "user model"])
def test_onnx_export_matches_guard(model_kind, cell_images, tiny_backbone_options, fit_user_model_guard, tmp_path):
    data, onnx_path, images_path = cell_images / "train", tmp_path / "guard.onnx", tmp_path / "images.npy"
    torch.save(timm.create_model("test_vit").state_dict(), weights := tmp_path / "vit.pt")
    guard = {
        "transformer": lambda: demur.train(data, backbone="test_vit", weights=weights, size=64, precision="fp32"),
        "trained grayscale": lambda: demur.train(
            data, epochs=2, channels=1, detectors="gram-star", **tiny_backbone_options
        ),
        "user model": lambda: fit_user_model_guard(detectors="knn"),
    }[model_kind]()
    demur.export(guard, onnx_path, cell_images / "val")
    size = guard.info()["preprocessing"]["size"]
    images = np.stack([Image.open(path).resize(size) for path in (cell_images / "test").glob("*/*")])
    np.save(images_path, images)
    output = subprocess.check_output([sys.executable, "-c", ONNX_RUNTIME_SCRIPT, onnx_path, images_path])
    expected = guard.score(images)[["confidence", "p_value"]]
    np.testing.assert_allclose(np.transpose(json.loads(output)), expected, atol=0.02)
    assert b"site-packages" not in onnx_path.read_bytes()


class TraceDependentCNN(TinyCNN):
    """A model whose features differ between eager execution and export."""

    def forward_features(self, images):
        return super().forward_features(images) * (3 if torch.compiler.is_compiling() else 1)


def test_failed_export_writes_no_file(fit_user_model_guard, tmp_path):
    guard = fit_user_model_guard(model=TraceDependentCNN(), detectors="energy", classes="granular,lobed,round")
    with pytest.raises(DemurError, match="disagrees"):
        demur.export(guard, tmp_path / "guard.onnx")
    with pytest.raises(DemurError, match="gradients"):
        demur.export(fit_user_model_guard(detectors="odin"), tmp_path / "guard.onnx")
    assert not list(tmp_path.iterdir())
