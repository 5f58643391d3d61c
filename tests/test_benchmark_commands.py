"""Smoke tests of `python -m benchmarks`: one benchmark of each command, on tiny synthetic inputs."""

import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import benchmarks
from benchmarks.__main__ import BENCHMARKS, main

PEER_LIBRARIES = {"cleanlab", "mapie", "monai", "pytorch_ood"}
BROAD_PROTOCOL = """
checkpoints = false

[datasets.cells]
path = "train"
test = "test"

[[tasks]]
name = "no round cells"
known = "cells"
hold_out = ["round"]
without = ["spiked"]
unknown.modality = "foreign"

[[compare]]
backbones = ["test_resnet"]
seeds = [0]
options = { size = 32, weights = "none", precision = "fp32" }
"""


@pytest.fixture
def run_benchmark(capsys):
    """Run a benchmark in this process, and return its output and its table rows, keyed by their first cell."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        output, errors = capsys.readouterr()
        assert exit_info.value.code == 0, errors
        rows = (line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("| "))
        return output, {name: cells for name, *cells in rows}

    return run


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_module_imports_and_defines_its_benchmarks(name):
    try:
        module = importlib.import_module(f"benchmarks.{name}")
    except ModuleNotFoundError as error:
        if error.name not in PEER_LIBRARIES:
            raise
        pytest.skip(f"{error.name} is not installed")
    targets = [target.split(":") for names in BENCHMARKS.values() for target in names.values()]
    assert all(callable(getattr(module, function)) for module_name, function in targets if module_name == name)


def test_help_lists_every_benchmark():
    root = Path(benchmarks.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-m", "benchmarks", "--help"], cwd=root, text=True)
    for command, names in BENCHMARKS.items():
        assert f"{command}: {', '.join(names)}" in output
        assert all((root / "benchmarks" / f"{target.split(':')[0]}.py").exists() for target in names.values())


def test_detection_broad(run_benchmark, cell_images, tmp_path):
    (tmp_path / "broad.toml").write_text(BROAD_PROTOCOL)
    options = "--protocol", tmp_path / "broad.toml", "--output", tmp_path, "--only", "single,learn,embeddings"
    _, rows = run_benchmark("detection", "broad", cell_images, *options)
    assert float(rows["modality AUROC"][0]) > 90
    assert float(rows["20 examples: AUROC"][0]) > 80
    assert float(rows["novel AUROC without prototype_score"][0]) > 50
    assert rows["no round cells"][-1] == rows["20 examples: AUROC"][0]


def test_calibration_error_bound(run_benchmark):
    _, rows = run_benchmark("calibration", "error-bound", "--repeats", 10, "--population-size", 20_000)
    assert list(rows) == ["Patients", "100", "400", "2000", "60", "250", "300"]
    _, supported_percent, violated_percent = map(float, rows["2000"])
    assert supported_percent == 100
    assert violated_percent <= 30


def test_performance_watch(run_benchmark):
    options = "--model", "test_resnet", "--size", 32, "--fit-count", 60
    output, rows = run_benchmark("performance", "watch", *options)
    assert "threads" in output
    for batch_size in ("1", "16"):
        unwatched_milliseconds, watched_milliseconds, overhead = rows[batch_size]
        assert float(unwatched_milliseconds) >= 0
        assert float(watched_milliseconds) > 0
        assert overhead.endswith("%")


def test_service_queries(run_benchmark):
    output, rows = run_benchmark("service", "queries", "--case-count", 80, "--series-count", 2)
    assert "with 80 cases" in output
    assert list(rows) == ["Request", "/cases", "/cases?thumbnails=true", "/cases/8", "/trend", "/metrics"]
    assert all(float(seconds) < 60 for (seconds,) in list(rows.values())[1:])
