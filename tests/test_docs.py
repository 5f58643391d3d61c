"""The examples of the README and the manual, run on synthetic images with a tiny network in place of each backbone."""

import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import model_factory
import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from tiny_model import build_dataset
from torch.utils.data import DataLoader

from demur.benchmarking.protocol import read_protocol
from demur.cases.repository import CaseRepository
from demur.detectors.registry import DETECTORS
from demur.guard import get_predictor
from demur.models.torch.architectures import Architecture
from demur.server.app import create_app
from demur.server.ingestion.recorder import CaseRecorder
from demur.training.recipes import RECIPES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED_COMMITS = ("3c98cda", "bae2793")
CLASS_NAMES = {"granular": "basophil", "lobed": "lymphocyte", "round": "platelet"}


def extract_examples(text):
    return tuple(re.findall(r"(?ms)^```(sh|python|toml)\n(.*?)^```", text))


def collect_examples():
    """Return a parameter for each distinct set of examples: today's pages, then those of each released commit."""
    parameters = {}
    for page in PAGES:
        versions = {"current": page.read_text()}
        for commit in RELEASED_COMMITS:  # the output is empty if the commit lacks the page, or the checkout the commit
            command = ["git", "show", f"{commit}:{page.relative_to(ROOT).as_posix()}"]
            versions[commit] = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
        for version, text in versions.items():
            if examples := extract_examples(text):
                parameters.setdefault(examples, pytest.param(page.name, examples, id=f"{version}-{page.name}"))
    return list(parameters.values())


@pytest.fixture
def example_globals(cell_images, model, tmp_path, monkeypatch):
    """The variables that the examples use, in a working directory with the files that they name."""
    for split in ("train", "val", "test"):
        for synthetic_name, class_name in CLASS_NAMES.items():
            shutil.copytree(cell_images / split / synthetic_name, tmp_path / "blood" / split / class_name)
    for name in ("x-rays", "incoming"):
        shutil.copytree(cell_images / "foreign", tmp_path / name)
    shutil.copytree(tmp_path / "blood/val", tmp_path / "new-site")
    (tmp_path / "model.py").write_text("from tiny_model import TinyCNN as build\n")
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    build_model, get_default_preprocessing = Architecture.build_model, Architecture.get_default_preprocessing

    def build_tiny_model(architecture, **_):
        return build_model(architecture if architecture.config else replace(architecture, name="test_resnet"))

    def get_tiny_preprocessing(architecture):
        return get_default_preprocessing(architecture) if architecture.config else {"size": (32, 32)}

    monkeypatch.setattr(Architecture, "build_model", build_tiny_model)
    monkeypatch.setattr(Architecture, "get_default_preprocessing", get_tiny_preprocessing)
    # The options of these two are parsed here; they run in their own tests.
    monkeypatch.setattr("demur.server.launcher.serve", lambda *_: None)
    monkeypatch.setattr("demur.demo.run_demo", lambda _: "")
    monkeypatch.chdir(tmp_path)
    loaders = {f"{split}_loader": DataLoader(build_dataset(f"blood/{split}"), 32) for split in ("train", "val")}
    return loaders | {"my_module": model, "size": (32, 32)}


def write_reviewed_store(guard):
    predictor = get_predictor(guard)
    recorder = CaseRecorder(CaseRepository.open_or_create("cases"), predictor, 0)
    client = TestClient(create_app(predictor, recorder=recorder), base_url="http://127.0.0.1")
    uploads = [("files", path.read_bytes()) for path in Path("x-rays").glob("*/*")]
    for row in client.post("/score", files=uploads).json():
        client.post(f"/cases/{row['case']}/review", json={"review": "junk"})


def write_other_models(model):
    """Write the files that other-models.md names, and return its variables."""
    vectors, labels = model_factory.make_embeddings(90, 0)
    np.save("vectors.npy", vectors)
    Path("table.csv").write_text("\n".join(["label", *labels]))
    model_factory.write_onnx(model, "model.onnx")
    model_factory.write_transformers_model(Path("classifier"), list(CLASS_NAMES.values()))
    model_factory.write_timm_model(Path("foundation"))
    variables = {"vectors": vectors, "labels": labels, "unet": model_factory.build_unet(3)}
    for seed, split in enumerate(["train", "val"]):
        variables[f"{split}_volumes"] = DataLoader(model_factory.make_volumes(30, seed))
    return variables


@pytest.mark.parametrize(("page_name", "examples"), collect_examples())
def test_examples_run(page_name, examples, example_globals, guard, run_cli):
    if page_name == "other-models.md":
        example_globals |= write_other_models(example_globals["my_module"])
    if page_name == "cases.md":
        write_reviewed_store(guard)
    assert run_cli("fit", "blood/train", "-o", "blood.demur").returncode == 0
    for language, code in examples:
        if language == "python":
            exec(code, dict(example_globals))
        elif language == "toml":
            Path("protocol.toml").write_text(code)
        else:
            for arguments in (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()):
                if arguments[:1] == ["demur"] and not any(argument.startswith("benchmarks/") for argument in arguments):
                    result = run_cli(*arguments[1:])
                    assert result.returncode == 0, (arguments, result.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked_page = page.parent / target if target else page
        assert linked_page.exists(), target
        assert not heading or f"#-{heading}\n" in linked_page.read_text().lower().replace(" ", "-"), heading


def test_every_detector_and_recipe_is_documented():
    methods = (ROOT / "docs" / "methods.md").read_text()
    assert [name for name in [*DETECTORS, *RECIPES] if f"`{name}`" not in methods] == []


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks" / "protocols").glob("*.toml")), ids=lambda path: path.name)
def test_result_protocols_are_valid(path):
    assert list(read_protocol(path).iter_experiments())
