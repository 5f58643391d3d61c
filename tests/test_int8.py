"""Int8 inference: export, quantization, the choice of precision, and the guarantees that must still hold."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import load_from_string, numpy_helper
from safetensors.numpy import load_file
from tiny_model import build_dataset, load_tensors

import demur
from demur import DemurError
from demur.calibration.score_shift import MIN_RESCORED_IMAGES, estimate_sample_size, sample_by_rank, shift_scores
from demur.data.image_options import ImageOptions
from demur.demo import synthetic
from demur.fitting.precision import compute_quantization_error
from demur.models.extractor import ModelRequest
from demur.models.torch.extractor import TorchExtractor
from demur.models.torch.onnx_export import export_function
from demur.quantization.int8 import LayerWeights, quantize_weights
from demur.quantization.synthetic import generate_synthetic_images
from demur.training.train import open_tta_extractor
from demur.utils.onnx_runtime import PIXEL_VALUES, OnnxRunner


@torch.no_grad()
def extract_fp32_and_int8(extractor, feature_names, pixels):
    sessions = (extractor.create_session(feature_names, torch.device("cpu"), name) for name in ("fp32", "int8"))
    return [session(torch.from_numpy(pixels)) for session in sessions]


@pytest.mark.parametrize("shape", [(40, 64), (40, 33), (16, 24, 3, 3)])
def test_quantized_weights_are_accurate_and_cannot_saturate(shape):
    rng = np.random.default_rng(0)
    weights, bias = rng.standard_t(3, shape).astype(np.float32), rng.normal(size=shape[0]).astype(np.float32)
    smoothing, mean = rng.uniform(0.5, 2, shape[1]).astype(np.float32), rng.normal(size=shape[1]).astype(np.float32)
    integers, scales, corrected_bias = quantize_weights(LayerWeights(weights, bias), smoothing, mean)
    integers, weights = integers.reshape(*shape[:2], -1).astype(int), weights.reshape(*shape[:2], -1)
    steps = scales[:, None, None] * smoothing[:, None]
    assert (np.abs(integers * steps - weights) <= 0.501 * steps).all()
    in_memory_order = integers.transpose(0, 2, 1).reshape(shape[0], -1)
    pairs = in_memory_order[:, : in_memory_order.shape[1] // 2 * 2].reshape(shape[0], -1, 2)
    assert 255 * max(pairs.clip(min=0).sum(2).max(), -pairs.clip(max=0).sum(2).min()) < 2**15
    output_at_mean = (integers * steps).sum(2) @ mean + corrected_bias
    np.testing.assert_allclose(output_at_mean, weights.sum(2) @ mean + bias, atol=1e-3)


@pytest.mark.parametrize(
    ("backbone", "operator", "count"),
    [
        ("test_resnet", "QuantizeLinear", 18),
        ("wrn-40-2", "QuantizeLinear", 75),
        ("test_vit", "DynamicQuantizeMatMul", 24),
    ],
)
def test_int8_graph_matches_torch_for_any_batch_and_thread_count(backbone, operator, count):
    feature_names = {"pooled_features", "row_sums"}
    extractor = TorchExtractor.open(ModelRequest(backbone, True, "none", ImageOptions(size=32))).quantize(feature_names)
    graph = load_from_string(extractor.int8_graph).graph
    assert [node.op_type for node in graph.node].count(operator) == count
    arrays = [numpy_helper.to_array(tensor) for tensor in graph.initializer]
    assert sum(array.size for array in arrays if array.dtype == np.int8) > 0.5 * sum(array.size for array in arrays)

    pixels = np.ascontiguousarray(generate_synthetic_images(24, (32, 32), 3)[:, ::-1])
    fp32_features, int8_features = extract_fp32_and_int8(extractor, feature_names, pixels)
    assert 0 < compute_quantization_error(fp32_features, int8_features) < 0.15
    for thread_count, subset in ((1, slice(3, 9)), (4, slice(5, 6)), (4, slice(None, None, -1))):
        actual = OnnxRunner(extractor.int8_graph, thread_count)({PIXEL_VALUES: pixels[subset].astype(np.float32)})
        expected = int8_features["pooled_features"].numpy()[subset]
        np.testing.assert_allclose(actual["pooled_features"], expected, rtol=1e-5, atol=1e-6)


def test_int8_supports_test_time_augmentation():
    request = ModelRequest("test_resnet", True, "none", ImageOptions(size=32))
    extractor = open_tta_extractor(request).quantize({"pooled_features"})
    features = extract_fp32_and_int8(extractor, {"pooled_features"}, generate_synthetic_images(8, (32, 32), 3))
    assert 0 < compute_quantization_error(*features) < 0.15


@pytest.mark.parametrize(("backbone", "size"), [("test_resnet", 32), ("vit_small_patch14_dinov2", 28)])
def test_int8_export_skips_decomposition(backbone, size, monkeypatch):
    """The exporter's second trace would slow every default fit."""
    monkeypatch.setattr(torch.export.ExportedProgram, "run_decompositions", None)
    request = ModelRequest(backbone, True, "none", ImageOptions(size=size))
    assert TorchExtractor.open(request).quantize({"pooled_features"}).int8_graph


def test_export_preserves_mutation_through_a_view():
    def mutate_after_view(inputs):
        total = inputs["x"] + 1
        view = total.view(1, -1)
        total.relu_()
        return {"y": view * 2}

    x = torch.randn(1, 4, 4) - 1
    graph = export_function(mutate_after_view, {"x": x}).SerializeToString()
    np.testing.assert_allclose(OnnxRunner(graph, 1)({"x": x.numpy()})["y"], mutate_after_view({"x": x})["y"])


def test_saved_graphs_are_reproducible_and_thread_safe_and_hold_no_paths(
    int8_guard, int8_guard_file, cell_images, tmp_path
):
    expected = int8_guard.score(cell_images / "test", device="cpu")
    with ThreadPoolExecutor(1) as executor:
        saving = executor.submit(int8_guard.save, tmp_path / "g")
        while not saving.done():
            assert int8_guard.score(cell_images / "test", device="cpu").equals(expected)
    saving.result()
    saved, original = (load_file(path) for path in (tmp_path / "g", int8_guard_file))
    for key in ("int8/graph", "judge/graph"):
        assert saved[key].tobytes() == original[key].tobytes()
        for text in (str(Path(demur.__file__).parent), "site-packages", ".py"):
            assert text not in str(load_from_string(saved[key].tobytes()).graph.node)


def test_int8_guard_keeps_false_alarm_rate(int8_guard, cell_images, tmp_path):
    assert list(int8_guard.state.calibration)[:2] == ["int8", "fp32"]
    id_images = synthetic.write_images(tmp_path, synthetic.ID_CLASSES, 200, 11, size=32)
    int8_rows, fp32_rows = (int8_guard.score(id_images, device="cpu", precision=name) for name in (None, "fp32"))
    assert not int8_rows["score"].equals(fp32_rows["score"])
    assert (int8_rows["label"] == fp32_rows["label"]).mean() > 0.97
    assert abs((int8_rows["p_value"] - fp32_rows["p_value"]).mean()) < 0.02
    for rows in (int8_rows, fp32_rows):
        assert 0.015 < (rows["decision"] == "defer").mean() < 0.09
    assert (int8_guard.score(cell_images / "foreign")["decision"] == "defer").all()


def test_int8_score_is_independent_of_batch(int8_guard, cell_images):
    paths = sorted((cell_images / "test").glob("*/*"))[::4]
    unbatched = int8_guard.score(paths, batch_size=1, device="cpu")["score"]
    batched = int8_guard.score([*paths, *sorted((cell_images / "foreign").glob("*/*"))], device="cpu")["score"]
    np.testing.assert_allclose(batched[: len(paths)], unbatched, atol=1e-3)


def test_int8_survives_serialization_and_recalibration(int8_guard, int8_guard_file, cell_images, tiny_backbone_options):
    expected = int8_guard.score(cell_images / "test")
    for restored in (demur.load(int8_guard_file), copy.deepcopy(int8_guard), pickle.loads(pickle.dumps(int8_guard))):
        assert restored.id == int8_guard.id
        assert restored.score(cell_images / "test").equals(expected)
    assert int8_guard.calibrate(cell_images / "val").state.calibration.keys() >= {"int8", "fp32"}
    options = tiny_backbone_options | {"precision": "int8", "device": "cpu"}
    assert demur.fit(cell_images / "train", detectors=int8_guard.detectors, **options).id == int8_guard.id


def test_user_model_is_quantized_only_on_request(fit_user_model_guard, model, cell_images):
    directory = cell_images / "test"
    expected = model(load_tensors(directory)[0]).softmax(1).amax(1).detach().numpy()
    for precision in (None, "auto"):
        assert fit_user_model_guard(precision=precision).state.classifier.extractor.int8_graph is None
    with pytest.raises(DemurError, match="no int8 graph"):
        fit_user_model_guard().score(directory, precision="int8")
    guard = fit_user_model_guard(precision="int8", device="cpu")
    from_files, from_tensors = (guard.score(inputs, device="cpu") for inputs in (directory, build_dataset(directory)))
    assert 0 < np.abs(from_files["confidence"] - expected).mean() < 0.02
    np.testing.assert_allclose(from_tensors["confidence"], from_files["confidence"], atol=0.02)
    np.testing.assert_allclose(guard.score(directory, precision="fp32")["confidence"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "patch", "message", "level"),
    [
        ({"detectors": "odin"}, None, "needs its gradients", "INFO"),
        ({}, ("demur.fitting.precision._MAX_QUANTIZATION_ERROR", 1e-4), "would change its features", "WARNING"),
        ({}, ("torch.export.export", None), "cannot be exported", "WARNING"),
    ],
)
def test_int8_falls_back_to_torch(
    options, patch, message, level, cell_images, tiny_backbone_options, monkeypatch, caplog
):
    if patch:
        monkeypatch.setattr(*patch)
    with caplog.at_level("INFO", "demur"):
        guard = demur.fit(cell_images / "val", **tiny_backbone_options | options | {"precision": None})
    assert "int8" not in guard.state.calibration
    assert [record.levelname for record in caplog.records if message in record.getMessage()] == [level]
    with pytest.raises(DemurError, match=f"is unsupported for this model: .*{message}"):
        demur.fit(cell_images / "val", **tiny_backbone_options | options | {"precision": "int8"})


def test_save_warns_if_scoring_graph_cannot_be_exported(int8_guard, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("torch.export.export", None)
    with caplog.at_level("WARNING", "demur"):
        int8_guard.save(tmp_path / "g")
    assert "will need torch to score" in caplog.text
    assert demur.load(tmp_path / "g").id == int8_guard.id


@pytest.mark.parametrize(("offset", "slope", "noise_std"), [(0, 1, 0.05), (0.5, 1.2, 0.2), (-0.3, 0.8, 0.6)])
def test_threshold_from_rescored_sample_keeps_false_alarm_rate(offset, slope, noise_std):
    rng, rates, sample_sizes = np.random.default_rng(0), [], []

    def sample_score_pairs(count):
        scores = rng.gumbel(size=(count, 1))
        return scores, offset + slope * scores + noise_std * rng.normal(size=(count, 1))

    test_scores = sample_score_pairs(50_000)[1]
    for _ in range(200):
        scores, rescored = sample_score_pairs(1500)
        pilot = sample_by_rank(scores[:, 0], MIN_RESCORED_IMAGES)
        sample = sample_by_rank(scores[:, 0], estimate_sample_size(scores[:, 0], (rescored - scores)[pilot, 0]))
        rates.append(np.mean(test_scores > np.quantile(shift_scores(scores, sample, rescored[sample]), 0.95)))
        sample_sizes.append(len(sample))
    assert abs(np.mean(rates) - 0.05) < 0.003
    assert np.std(rates) < 0.009  # 0.0056 if all images were rescored
    assert np.mean(sample_sizes) < (100 if noise_std < 0.1 else 750)
