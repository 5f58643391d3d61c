"""The predictor's ONNX Runtime backends: a guard file's own graphs, and an exported file."""

import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

import demur
from demur import DemurError
from demur.demo import synthetic
from demur.detectors.registry import DETECTORS
from demur.guard import get_predictor
from demur.inference.onnx_backend import Int8Backend
from demur.inference.predictor import load_predictor
from demur.inference.torch_backend import TorchBackend
from demur.server.app import create_app

FIXTURES = Path(__file__).with_name("fixtures")
REPORT_TORCH_IMPORT = """
import atexit, sys
from demur.cli import main
atexit.register(lambda: print("torch" in sys.modules, file=sys.stderr))
main()
"""


def score_without_torch(*arguments):
    command = [sys.executable, "-c", REPORT_TORCH_IMPORT, "score", *map(str, arguments), "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr.endswith("False\n"), result.stderr
    return parse_rows(result)


def parse_rows(result):
    assert result.returncode == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout), keep_default_na=False)


def select_backend(path, with_features=False, **keywords):
    return load_predictor(path).create_job(keywords=keywords, with_features=with_features).backend


def assert_rows_close(actual, expected):
    pd.testing.assert_frame_equal(actual, expected[actual.columns], check_dtype=False, rtol=1e-3, atol=0.006)


@pytest.fixture(scope="module")
def inputs(cell_images, tmp_path_factory):
    black = tmp_path_factory.mktemp("blank") / "black.png"
    Image.new("RGB", (40, 40)).save(black)
    return [cell_images / "test", cell_images / "foreign", black]


def test_score_command_matches_python(int8_guard, int8_guard_file, inputs):
    actual = score_without_torch(int8_guard_file, *inputs, "--probabilities", "--false-alarm", 0.1)
    expected = int8_guard.score(inputs, probabilities=True, false_alarm=0.1, device="cpu")
    assert list(actual.columns) == list(expected.columns)
    assert_rows_close(actual, expected)


def test_scoring_graph_covers_one_pass_detectors_and_exemplars(
    run_cli, cell_images, tiny_backbone_options, inputs, tmp_path
):
    one_pass = [name for name, detector in DETECTORS.items() if not detector.requires_gradients]
    guard = demur.fit(
        cell_images / "train", detectors=one_pass, gram_orders=3, **tiny_backbone_options | {"precision": "int8"}
    )
    guard = guard.learn(unknown=cell_images / "test" / synthetic.NOVEL_CLASS)
    guard.save(tmp_path / "guard")
    assert isinstance(select_backend(tmp_path / "guard", device="cpu"), Int8Backend)
    assert_rows_close(
        parse_rows(run_cli("score", tmp_path / "guard", *inputs, "--device", "cpu")), guard.score(inputs, device="cpu")
    )


def test_float32_features_and_gpus_select_the_torch_backend(int8_guard_file, monkeypatch):
    assert isinstance(select_backend(int8_guard_file, precision="fp32"), TorchBackend)
    assert isinstance(select_backend(int8_guard_file, with_features=True), TorchBackend)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    assert isinstance(select_backend(int8_guard_file), TorchBackend)
    assert isinstance(select_backend(int8_guard_file, device="cpu"), Int8Backend)


def test_saliency_uses_the_file_as_it_was_loaded(int8_guard, int8_guard_file, cell_images, tmp_path):
    path = tmp_path / "guard"
    path.write_bytes(int8_guard_file.read_bytes())
    predictors = load_predictor(path), get_predictor(int8_guard)
    path.write_bytes(b"replaced")
    upload = {"files": next((cell_images / "foreign").glob("*/*")).read_bytes()}
    onnx_row, torch_row = (
        TestClient(create_app(predictor, keywords={"device": "cpu"}), base_url="http://127.0.0.1")
        .post("/score?heat_maps=true", files=upload)
        .json()[0]
        for predictor in predictors
    )
    assert onnx_row["heat_map"].startswith("data:image/png")
    assert (onnx_row["heat_map"], onnx_row["decision"]) == (torch_row["heat_map"], torch_row["decision"])


@pytest.fixture(scope="module")
def exported(int8_guard, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "cells.ONNX"
    demur.export(int8_guard, path)
    return path


def test_exported_file_matches_the_guard(int8_guard, exported, inputs):
    actual = score_without_torch(exported, *inputs, "--per", "file", "--candidates", "--max-error", 0.3)
    expected = int8_guard.score(inputs, per="file", candidates=True, max_error=0.3, device="cpu")
    assert set(actual["reason"]) >= {"", "unfamiliar appearance"}
    assert_rows_close(actual, expected)
    outputs = onnxruntime.InferenceSession(exported).get_outputs()
    assert [output.name for output in outputs] == ["probabilities", "score", "p_value"]


def test_exported_file_can_be_served(exported, cell_images):
    client = TestClient(create_app(load_predictor(exported)), base_url="http://127.0.0.1")
    upload = {"files": next((cell_images / "foreign").glob("*/*")).read_bytes()}
    (row,) = client.post("/score?heat_maps=true", files=upload).json()
    assert (row["decision"], row["heat_map"]) == ("defer", None)
    assert row["image"].startswith("data:image/png")


@pytest.mark.parametrize("name", ["format-1-own.onnx", "format-2-int8.onnx", "format-2-int8.demur"])
def test_frozen_graphs_reproduce_their_scores(name, run_cli, tmp_path):
    expected = json.loads((FIXTURES / "graphs.json").read_text())[name]
    images = np.array(json.loads((FIXTURES / "format-1.json").read_text())["images"], np.uint8)
    for index, image in enumerate(images.repeat(8, 1).repeat(8, 2)):
        Image.fromarray(image).save(tmp_path / f"{index:02}.png")
    actual = parse_rows(run_cli("score", FIXTURES / name, tmp_path, "--device", "cpu"))
    assert actual["label"].tolist() == expected["label"]
    # In int8, the last bit of another processor can change a quantized value, and so a rank by one or two.
    np.testing.assert_allclose(actual["p_value"], expected["p_value"], atol=0.025 if name.endswith("demur") else 1e-4)
    assert (actual["decision"] == "defer").tolist() == [p_value <= 0.05 for p_value in expected["p_value"]]
    np.testing.assert_allclose(actual["score"], expected["score"], rtol=0.05 if name.endswith("demur") else 0.002)


def test_invalid_onnx_files_and_options_are_rejected(run_cli, exported, cell_images, tmp_path):
    for content in (b"", b"no graph at all", exported.read_bytes()[:9000]):
        (tmp_path / "other.onnx").write_bytes(content)
        result = run_cli("score", tmp_path / "other.onnx", cell_images / "foreign")
        assert "not written by demur export" in result.stderr
    assert "no file" in run_cli("score", tmp_path / "none.onnx", cell_images / "foreign").stderr
    assert "leave out" in run_cli("score", exported, cell_images / "foreign", "--precision", "fp32").stderr


def test_checksum_covers_the_graph_and_the_metadata(exported, tmp_path):
    content, path = exported.read_bytes(), tmp_path / "changed.onnx"
    weights = max(onnx.load(exported).graph.initializer, key=lambda tensor: len(tensor.raw_data)).raw_data
    replacements = [
        (weights, weights[:-4] + bytes(4 * [1])),
        (b"false_alarm\x12\x040.05", b"false_alarm\x12\x040.01"),
        (b'"precision": "int8"', b'"precision": "fp32"'),
        (b'"format": 3', b'"format": 2'),
        (b"crc32", b"crc33"),
    ]
    for old, new in replacements:
        assert old in content
        path.write_bytes(content.replace(old, new))
        with pytest.raises(DemurError, match="checksum does not match"):
            demur.load(path)
    model = onnx.load(exported)
    onnx.checker.check_model(model)
    onnx.save(model, path)
    assert demur.load(path).id == demur.load(exported).id


def test_exported_file_scores_from_python(int8_guard, exported, inputs, tmp_path):
    loaded = demur.load(exported)
    assert (loaded.id, loaded.classes, loaded.detectors) == (int8_guard.id, int8_guard.classes, ["fusion"])
    expected = int8_guard.score(inputs, device="cpu", false_alarm=0.1)
    for guard in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_rows_close(guard.score(inputs, false_alarm=0.1), expected)
    assert demur.drift(loaded, inputs[1])["drifted"]
    with pytest.raises(DemurError, match="takes 8-bit images"):
        loaded.score(torch.randn(2, 3, 32, 32))
    for method, argument in ((loaded.save, tmp_path / "guard"), (loaded.learn, inputs[0]), (loaded.embed, inputs)):
        with pytest.raises(DemurError, match="exported ONNX file can only score"):
            method(argument)
