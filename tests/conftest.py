"""Shared fixtures: synthetic images, a small user model, fitted guards and the command line."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from tiny_model import train_tiny_model

import demur
from demur import cli
from demur.demo import synthetic

pytest_plugins = ["server_process"]

# MONAI 1.6 cannot be imported without this decorator, which torch 2.16 has dropped. No network that we use needs it.
vars(torch.jit).setdefault("interface", lambda interface: interface)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cell_images(tmp_path_factory):
    """Synthetic 32-pixel images by class: train, val, test (with a novel class) and foreign (far-OOD)."""
    root = tmp_path_factory.mktemp("cells")
    subsets = [
        ("train", synthetic.ID_CLASSES, 70),
        ("val", synthetic.ID_CLASSES, 40),
        ("test", (*synthetic.ID_CLASSES, synthetic.NOVEL_CLASS), 20),
        ("foreign", (synthetic.FAR_OOD_CLASS,), 20),
    ]
    for seed, (name, class_names, count) in enumerate(subsets):
        synthetic.write_images(root / name, class_names, count, seed, size=32)
    return root


@pytest.fixture(scope="session")
def model(cell_images):
    return train_tiny_model(cell_images / "train")


@pytest.fixture(scope="session")
def fit_user_model_guard(cell_images, model):
    """A function that fits a guard around `model`, with the given options."""

    def fit_guard(**options):
        defaults = {"model": model, "calibrate_on": cell_images / "val", "size": 32}
        return demur.fit(cell_images / "train", **defaults | options)

    return fit_guard


@pytest.fixture(scope="session")
def tiny_backbone_options():
    """The options of a guard on a tiny backbone with random weights."""
    return {"backbone": "test_resnet", "weights": "none", "size": 32, "precision": "fp32"}


@pytest.fixture(scope="session")
def guard(cell_images, tiny_backbone_options):
    return demur.fit(cell_images / "train", detectors="fusion,energy,gram-star", **tiny_backbone_options)


@pytest.fixture(scope="session")
def guard_file(guard, tmp_path_factory):
    path = tmp_path_factory.mktemp("guard") / "cells.demur"
    guard.save(path)
    return path


@pytest.fixture(scope="session")
def int8_guard(cell_images, tiny_backbone_options):
    """A guard that decides in int8."""
    options = tiny_backbone_options | {"precision": "int8", "device": "cpu"}
    return demur.fit(cell_images / "train", detectors="fusion,energy,gram-star", **options)


@pytest.fixture(scope="session")
def int8_guard_file(int8_guard, tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "cells.demur"
    int8_guard.save(path)
    return path


@pytest.fixture(scope="session")
def real_data_directory():
    if not os.environ.get("DEMUR_DATA"):
        pytest.skip("DEMUR_DATA is not set")
    return Path(os.environ["DEMUR_DATA"])


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs the command line in this process, and returns a CompletedProcess."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["demur", *map(str, arguments)])
        logger = logging.getLogger("demur")
        for name in ("handlers", "level", "propagate"):
            monkeypatch.setattr(logger, name, [] if name == "handlers" else getattr(logger, name))
        capsys.readouterr()
        with pytest.raises(SystemExit) as raised:
            cli.main()
        stdout, stderr = capsys.readouterr()
        assert "DEMUR_DEBUG" not in stderr, stderr
        return subprocess.CompletedProcess(arguments, raised.value.code, stdout, stderr)

    return run_command


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
