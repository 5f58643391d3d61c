"""Running a guard that was fitted on a module with `--model FILE.py:FUNCTION`."""

import copy
import io
import logging
from pathlib import Path

import pandas as pd
import pytest
import timm
import torch
from torch import nn

import demur
from demur import DemurError
from demur.serialization.container import StoredFile
from demur.serialization.schema import GUARD_FILE

FUNCTIONS = """
def build():
    return TinyCNN()

def build_seeded():
    torch.manual_seed(3)
    return TinyCNN()

def build_trained(name="fitted.pt"):
    torch.manual_seed(3)
    model = TinyCNN()
    model.load_state_dict(torch.load(f"{DIRECTORY}/{name}"))
    return model

def build_other_checkpoint():
    return build_trained("other.pt")

def build_pretrained_with_new_head():
    model = build_other_checkpoint()
    model.fc = nn.Linear(24, 3)
    return model

def build_wider():
    return TinyCNN(4)

def build_other_activation():
    model = TinyCNN()
    model.stages[2][2] = nn.SiLU()
    return model

def build_other_stride():
    model = TinyCNN()
    model.stages[1][0].stride = 1, 1
    return model

def build_other_pooling():
    model = TinyCNN()
    model.forward_features = lambda images: model.stages(images).amax((2, 3))
    return model
"""


@pytest.fixture(scope="module")
def fitted_guard(fit_user_model_guard):
    return fit_user_model_guard()


@pytest.fixture(scope="module")
def directory(fitted_guard, model, tmp_path_factory):
    """A directory with guard.demur, model.py, and the checkpoints of the fitted model and of another."""
    directory, state = tmp_path_factory.mktemp("function"), model.state_dict()
    fitted_guard.save(directory / "guard.demur")
    torch.save(state, directory / "fitted.pt")
    torch.save(state | {"fc.bias": state["fc.bias"] + 1e-3}, directory / "other.pt")
    source = Path(__file__).with_name("tiny_model.py").read_text()
    (directory / "model.py").write_text(f"{source}\nDIRECTORY = {str(directory)!r}\n{FUNCTIONS}")
    return directory


@pytest.mark.parametrize("name", ["build", "build_seeded", "build_trained", "build_pretrained_with_new_head"])
def test_function_gets_the_stored_weights(name, directory, fitted_guard, cell_images):
    loaded = demur.load(directory / "guard.demur", f"{directory}/model.py:{name}")
    assert loaded.id == fitted_guard.id
    assert loaded.score(cell_images / "test").equals(fitted_guard.score(cell_images / "test"))


def test_commands_run_with_the_function(directory, fitted_guard, cell_images, run_cli, tmp_path):
    def score(*arguments):
        return pd.read_csv(io.StringIO(run_cli("score", *arguments, cell_images / "test").stdout))

    option, expected = ("--model", f"{directory}/model.py:build"), fitted_guard.score(cell_images / "test")
    assert score(directory / "guard.demur", *option)["score"].tolist() == pytest.approx(expected["score"], abs=1e-4)
    arguments = "--unknown", cell_images / "foreign", "-o", tmp_path / "learned.demur"
    assert run_cli("learn", directory / "guard.demur", *option, *arguments).returncode == 0
    assert score(tmp_path / "learned.demur", *option)["label"].tolist() == expected["label"].tolist()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("build_other_checkpoint", r"(?s)weights differ.*fc\.bias: different values"),
        ("build_wider", r"(?s)differ in name or shape.*fc\.weight"),
        ("build_other_activation", "architecture differs"),
        ("build_other_stride", "architecture differs"),
        ("build_other_pooling", "architecture differs"),
    ],
)
def test_other_model_is_rejected(name, message, directory):
    with pytest.raises(DemurError, match=message):
        demur.load(directory / "guard.demur", f"{directory}/model.py:{name}")


def test_module_with_the_same_weights_and_another_activation_is_rejected(directory, model):
    changed = copy.deepcopy(model)
    changed.stages[0][2] = nn.LeakyReLU()
    with pytest.raises(DemurError, match="architecture differs"):
        demur.load(directory / "guard.demur", changed)


def test_module_is_compared_with_a_named_architecture(cell_images, tmp_path):
    module = timm.create_model("test_resnet", num_classes=3)
    torch.save(module.state_dict(), weights := tmp_path / "weights.pt")
    guard = demur.fit(cell_images / "val", model="test_resnet", weights=weights, unseen=True, size=32)
    guard.save(tmp_path / "guard.demur")
    assert demur.load(tmp_path / "guard.demur", module).info() == guard.info()
    module.act1 = nn.GELU()
    with pytest.raises(DemurError, match="architecture differs"):
        demur.load(tmp_path / "guard.demur", module)


def test_guard_without_reference_outputs_runs_and_says_so(directory, fitted_guard, cell_images, tmp_path, caplog):
    stored = GUARD_FILE.read(directory / "guard.demur")
    metadata = {key: value for key, value in stored.metadata.items() if key != "reference_outputs"}
    (tmp_path / "old.demur").write_bytes(GUARD_FILE.encode(StoredFile(metadata, stored.sections)))
    with caplog.at_level(logging.WARNING, "demur"):
        loaded = demur.load(tmp_path / "old.demur", f"{directory}/model.py:build")
    assert "only the tensor names and shapes" in caplog.text
    assert loaded.score(cell_images / "test").equals(fitted_guard.score(cell_images / "test"))
