"""Files written by commit 3c98cda load unchanged and give the same decisions.

The fixtures cover guard format 2, memory format 1, exported ONNX format 2 and case store format 1. They hold tiny
networks and synthetic images. `expected.json` records that commit's results on `inputs.npz`. Never regenerate them.
"""

import hashlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from model_factory import build_3d_classifier
from PIL import Image
from released_files import P_VALUE_TOLERANCE, assert_scores_match, load_stored_weights
from safetensors import safe_open
from safetensors.numpy import load_file
from tiny_model import TinyCNN

import demur
from benchmarks.service_harness import ServiceProcess, wait_until

FIXTURES = Path(__file__).with_name("fixtures") / "3c98cda"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
GUARDS = EXPECTED["guards"]
INPUTS = dict(np.load(FIXTURES / "inputs.npz"))
USER_MODELS = {"all-detectors": TinyCNN, "volumes": build_3d_classifier}
GUARD_PRECISIONS = [(name, precision) for name, guard in GUARDS.items() for precision in guard["scores"]]
PRIMARY_SCORE_COLUMNS = ["decision", "score", "p_value", "reason", "score_fusion"]


def build_user_model(name):
    """Return the user's module with the weights stored in the guard, or None if the guard needs no module."""
    return load_stored_weights(USER_MODELS[name](), FIXTURES / f"{name}.demur") if name in USER_MODELS else None


def load_guard(name):
    return demur.load(FIXTURES / f"{name}.demur", build_user_model(name))


def get_input_type(name):
    return name if name in ("embeddings", "volumes") else "images"


def score_inputs(guard, name, precision):
    inputs = INPUTS[get_input_type(name)]
    if name == "volumes":
        inputs = torch.utils.data.TensorDataset(torch.tensor(inputs))
    return guard.score(inputs, precision=precision, device="cpu", probabilities=True).drop(columns="path")


def learn_from_inputs(guard, name, directory):
    input_type = get_input_type(name)
    reviewed, labels = INPUTS[f"{input_type}_reviewed"], INPUTS[f"{input_type}_labels"].tolist()
    if input_type == "images":
        for index, (image, label) in enumerate(zip(reviewed, labels, strict=True)):
            (directory / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / label / f"{index}.png")
    data = directory if input_type == "images" else (reviewed, labels)
    return guard.learn(data, INPUTS[f"{input_type}_unknown"], device="cpu")


def score_with_cli(run_cli, guard_path, directory):
    for index, image in enumerate(INPUTS["images"]):
        Image.fromarray(image).save(directory / f"{index:02}.png")
    result = run_cli("score", guard_path, directory, "--device", "cpu", "--probabilities")
    return pd.read_csv(io.StringIO(result.stdout), keep_default_na=False).drop(columns="path")


def read_description(path):
    """Return the JSON metadata of a guard or memory file."""
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    return json.loads(metadata["demur memory" if path.suffix == ".memory" else "demur"])


def read_tensor_types(path):
    return {key: f"{tensor.dtype}, {tensor.ndim} axes" for key, tensor in load_file(path).items()}


def compute_guard_id(path):
    """Compute a guard's id from its file, as format 2 defines it."""
    description = {
        key: value for key, value in read_description(path).items() if key not in ("format", "id", "history")
    }
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for key, tensor in sorted(load_file(path).items()):
        if not key.startswith("judge/"):
            digest.update(key.encode() + tensor.tobytes())
    return digest.hexdigest()[:12]


def assert_json_matches(actual, expected, location="$"):
    """Assert that keys, strings and integers are equal, and that floats are close."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), location
        for key in expected:
            assert_json_matches(actual[key], expected[key], f"{location}.{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_json_matches(*pair, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=0.05, abs=P_VALUE_TOLERANCE), location
    else:
        assert actual == expected, location


@pytest.mark.parametrize(("name", "precision"), GUARD_PRECISIONS)
def test_guard_scores_are_unchanged(name, precision):
    assert_scores_match(score_inputs(load_guard(name), name, precision), GUARDS[name]["scores"][precision], precision)


@pytest.mark.parametrize("name", GUARDS)
def test_guard_info_is_unchanged(name, run_cli):
    assert load_guard(name).info() == GUARDS[name]["info"] | {"format": 3}
    assert json.loads(run_cli("info", FIXTURES / f"{name}.demur", "--json").stdout) == GUARDS[name]["info"]


@pytest.mark.parametrize("name", GUARDS)
def test_save_after_load_keeps_id_tensors_and_metadata(name, tmp_path):
    load_guard(name).save(tmp_path / f"{name}.demur")
    originals = sorted(FIXTURES.glob(f"{name}.demur*"))
    assert [path.name for path in sorted(tmp_path.iterdir())] == [path.name for path in originals]
    assert compute_guard_id(FIXTURES / f"{name}.demur") == GUARDS[name]["info"]["id"]
    for original in originals:
        saved = tmp_path / original.name
        assert read_description(saved) | {"format": None} == read_description(original) | {"format": None}
        assert read_tensor_types(saved).items() >= read_tensor_types(original).items()
        tensors = load_file(saved)
        for key, expected in load_file(original).items():
            if key != "judge/graph":  # the scoring graph is exported again on each save
                np.testing.assert_array_equal(tensors[key], expected, err_msg=key)


def assert_same_update(guard, expected_info):
    """Assert that `learn` made the same use of the reviews and of the memory as it did in the release."""
    infos = guard.info(), expected_info
    assert_json_matches(*({key: info[key] for key in info.keys() - {"id", "format", "history"}} for info in infos))
    actual_history, expected_history = (info["history"] for info in infos)
    assert actual_history["parent"] == expected_history["learned"]["last"]["from"]
    assert actual_history["images_by_class"] == expected_history["images_by_class"]
    for key in ("rounds", "reviewed", "examples"):
        assert actual_history["learned"][key] == expected_history["learned"][key], key


@pytest.mark.parametrize("name", [name for name, guard in GUARDS.items() if "after_learn" in guard])
def test_learn_from_stored_memory_fits_the_same_classifier(name, tmp_path):
    """The primary score is not compared: a new guard gets the current `fusion` and exemplar scorer."""
    expected, updated = GUARDS[name]["after_learn"], learn_from_inputs(load_guard(name), name, tmp_path / "reviewed")
    updated.save(tmp_path / "updated.demur")
    # The id digests the refitted tensors, whose last bits depend on the CPU, so it is recomputed from the file.
    assert updated.id == compute_guard_id(tmp_path / "updated.demur")
    assert_same_update(updated, expected["info"])
    assert read_tensor_types(tmp_path / "updated.demur").items() >= expected["tensors"].items()
    assert read_tensor_types(tmp_path / "updated.demur.memory").items() >= expected["memory_tensors"].items()
    for precision, scores in expected["scores"].items():
        scores = {key: values for key, values in scores.items() if key not in PRIMARY_SCORE_COLUMNS}
        table = score_inputs(updated, name, precision).drop(columns=PRIMARY_SCORE_COLUMNS)
        # The new images' features are computed in the guard's default precision, which sets the tolerance.
        assert_scores_match(table, scores, next(iter(expected["scores"])))
    assert set(updated.score(INPUTS[f"{get_input_type(name)}_unknown"], device="cpu")["decision"]) == {"defer"}


@pytest.mark.parametrize("name", [name for name, guard in GUARDS.items() if "after_learn" in guard])
def test_stored_memory_serves_a_comparison(name):
    guard = load_guard(name)
    comparison = demur.compare(guard, load_guard(name), device="cpu")
    assert comparison["images"] >= guard.memory.fitting.size
    assert (comparison.changed_decisions, comparison.changed_labels) == (0, 0)


@pytest.mark.parametrize("file_name", EXPECTED["cli_scores"])
def test_stored_onnx_graphs_score_unchanged(file_name, run_cli, tmp_path):
    precision = "fp32" if file_name.endswith(".onnx") else "int8"
    table = score_with_cli(run_cli, FIXTURES / file_name, tmp_path)
    assert_scores_match(table, EXPECTED["cli_scores"][file_name], precision)


def test_export_keeps_interface_and_metadata(tmp_path):
    import onnx

    demur.export(load_guard("learned"), tmp_path / "learned.onnx", precision="fp32")
    exported, original = (onnx.load(directory / "learned.onnx") for directory in (tmp_path, FIXTURES))
    for ports in ("input", "output"):
        names = [[port.name for port in getattr(model.graph, ports)] for model in (exported, original)]
        assert names[0] == names[1]
    metadata = [
        {entry.key: json.loads(entry.value) for entry in model.metadata_props} for model in (exported, original)
    ]
    entries = [entry.pop("demur") for entry in metadata]
    assert metadata[0].items() >= metadata[1].items()
    assert entries[0].items() >= (entries[1] | {"format": 3}).items()


@pytest.fixture
def store_directory(tmp_path):
    return shutil.copytree(FIXTURES / "cases", tmp_path / "cases")


def start_server(store_directory, quiet_for):
    options = "--store", store_directory, "--per", "series", "--quiet-for", quiet_for, "--device", "cpu"
    return ServiceProcess(FIXTURES / "backbone-int8.demur", *options)


def test_store_lists_same_cases(store_directory, run_cli):
    assert run_cli("cases", store_directory, "--replaced").stdout.splitlines() == EXPECTED["store"]["csv"]


def test_store_serves_same_responses(store_directory):
    with start_server(store_directory, quiet_for=1e12) as server:
        for path, expected in EXPECTED["store"]["responses"].items():
            assert server.client.get(path).json() == expected, path
        assert server.client.get("/cases/3/frames/1").json()["image"].startswith("data:image/png")


def test_store_pending_frames_are_decided(store_directory):
    expected = EXPECTED["store"]["pending_case"]
    with start_server(store_directory, quiet_for=0) as server:
        (case,) = wait_until(lambda: server.client.get(f"/cases?status=all&after={expected['case'] - 1}").json())
    assert_json_matches(case, expected | {"received": case["received"]})


def test_learn_from_store_is_unchanged(store_directory):
    updated = load_guard("backbone-int8").learn(store_directory, device="cpu")
    assert_same_update(updated, EXPECTED["store"]["info_after_learn"])
