"""The exported file makes the guard's decisions: in its precision, in any batch, and at the threshold."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import demur
from demur.inference.onnx_backend import ExportedBackend
from demur.utils.onnx_runtime import create_onnx_session


def test_export_defers_when_p_value_equals_false_alarm_rate(run_cli, cell_images, tiny_backbone_options, tmp_path):
    calibration_images = np.stack([Image.open(path) for path in sorted((cell_images / "val").glob("*/*"))[::6][:19]])
    guard = demur.fit(cell_images / "train", **tiny_backbone_options).calibrate(calibration_images)
    guard.save(tmp_path / "g")
    assert run_cli("export", tmp_path / "g", "-o", tmp_path / "g.onnx", "--decision").returncode == 0
    assert b"site-packages" not in (tmp_path / "g.onnx").read_bytes()

    images = load_images(cell_images)
    session = onnxruntime.InferenceSession(tmp_path / "g.onnx")
    assert session.get_inputs()[0].shape == ["N", 32, 32, 3]
    p_values, defer = session.run(["p_value", "defer"], {"images": images})
    is_deferred = (guard.score(images)["decision"] == "defer").to_numpy()
    assert 0 < is_deferred.sum() < len(images)
    np.testing.assert_allclose(p_values[is_deferred], 1 / 20, rtol=1e-6)
    np.testing.assert_array_equal(p_values.astype(np.float64) <= 0.05, is_deferred)
    np.testing.assert_array_equal(defer, is_deferred)


def load_images(cell_images):
    paths = [*sorted((cell_images / "test").glob("*/*")), *sorted((cell_images / "foreign").glob("*/*"))]
    return np.stack([Image.open(path).convert("RGB") for path in paths])


def assert_file_matches_guard(path, guard, images):
    """Plain ONNX Runtime gives the guard's scores, decisions and labels for any batch size and thread count."""
    expected = guard.score(images, device="cpu")
    # The tolerance separates the two precisions.
    assert not np.allclose(guard.score(images, precision="fp32")["score"], expected["score"], 1e-3, 1e-3)
    for batch_size, thread_count in ((1, 1), (7, 2), (len(images), 4)):
        session = create_onnx_session(path.read_bytes(), thread_count)
        assert [output.name for output in session.get_outputs()] == ["probabilities", "score", "p_value"]
        batches = np.split(images, range(batch_size, len(images), batch_size))
        outputs = [session.run(None, {"images": batch}) for batch in batches]
        probabilities, scores, p_values = map(np.concatenate, zip(*outputs, strict=True))
        np.testing.assert_allclose(scores, expected["score"], 1e-3, 1e-3)
        assert (p_values <= 0.05).tolist() == (expected["decision"] == "defer").tolist()
        assert np.array(guard.classes)[probabilities.argmax(1)].tolist() == expected["label"].tolist()


def test_command_exports_int8_and_records_the_comparison(run_cli, int8_guard, int8_guard_file, cell_images, tmp_path):
    path, json_path, report_path = (tmp_path / name for name in ("g.onnx", "g.json", "g.html"))
    result = run_cli("export", int8_guard_file, "-o", path, "--json", json_path, "--report", report_path)
    assert result.returncode == 0, result.stderr
    assert "0 decisions and 0 labels change, of 210 images (memory)" in result.stdout
    record = json.loads(json_path.read_text())
    assert (record["old"]["precision"], record["new"]["precision"], record["images"]) == ("int8", "int8", 210)
    assert int8_guard.id in report_path.read_text()
    assert_file_matches_guard(path, int8_guard, load_images(cell_images))


def test_dynamic_quantization_does_not_depend_on_the_batch(cell_images, tiny_backbone_options, tmp_path):
    options = tiny_backbone_options | {"backbone": "test_vit", "precision": "int8", "device": "cpu"}
    guard = demur.fit(cell_images / "val", **options)
    result = demur.export(guard, tmp_path / "g.onnx", cell_images / "test")
    assert result.keys() == {"probability", "score", "p_value"}
    assert max(result.values()) < 0.01
    assert (result.comparison["images"], result.comparison.changed_decisions) == (80, 0)
    assert_file_matches_guard(tmp_path / "g.onnx", guard, load_images(cell_images))


def test_float32_file_matches_the_guard_in_float32(int8_guard, cell_images, tmp_path, caplog):
    result, images = demur.export(int8_guard, tmp_path / "g.onnx", precision="fp32"), load_images(cell_images)
    assert result.precision == "fp32"
    assert "as the guard does with precision='fp32'" in caplog.text
    actual, expected = demur.load(tmp_path / "g.onnx").score(images), int8_guard.score(images, precision="fp32")
    np.testing.assert_allclose(actual[["score", "p_value"]], expected[["score", "p_value"]], 1e-3, 0.01)
    assert not np.allclose(actual["score"], int8_guard.score(images, device="cpu")["score"], 1e-3, 0.01)
    assert {node.domain for node in onnx.load(tmp_path / "g.onnx").graph.node} == {""}


def test_released_int8_graph_can_be_exported(tmp_path):
    """Its opset is older than that of the scoring graph."""
    guard = demur.load(Path(__file__).with_name("fixtures") / "3c98cda" / "backbone-int8.demur", memory=False)
    result = demur.export(guard, tmp_path / "g.onnx")
    assert (result.precision, result.comparison["source"]) == ("int8", "synthetic images")
    assert result["score"] < 1e-3


def test_ties_with_the_threshold_do_not_block_export(int8_guard, cell_images, tmp_path, monkeypatch):
    """Ten copies of the image whose score is the threshold change their decision with the last bits of the score."""
    images = np.stack([Image.open(path) for path in sorted((cell_images / "val").glob("*/*"))[::6][:19]])
    guard = int8_guard.calibrate(images, device="cpu")
    copies = images[[guard.score(images, device="cpu")["score"].argmax()] * 10]
    predict, was_accepted = ExportedBackend.predict, guard.score(copies, device="cpu")["decision"][0] == "accept"

    def shift_scores(backend, pixels):
        outputs = predict(backend, pixels)
        return outputs._replace(scores=outputs.scores + (1e-4 if was_accepted else -1e-4))

    monkeypatch.setattr(ExportedBackend, "predict", shift_scores)
    assert demur.export(guard, tmp_path / "g.onnx", copies).comparison.changed_decisions == 10


def test_invalid_precision_or_images_write_no_file(guard, int8_guard, tmp_path):
    for precision, message in (("int8", "no int8 graph"), ("bf16", "precision")):
        with pytest.raises(demur.DemurError, match=message):
            demur.export(guard, tmp_path / "g.onnx", precision=precision)
    (tmp_path / "broken.png").write_bytes(b"not an image")
    with pytest.raises(demur.DemurError, match="none of the images"):
        demur.export(int8_guard, tmp_path / "g.onnx", [tmp_path / "broken.png"])
    assert not (tmp_path / "g.onnx").exists()
