"""ONNX Runtime's telemetry is disabled in every process that uses demur."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FIXTURES = Path(__file__).with_name("fixtures")
SCORE_IN_CHILD_PROCESS = (
    "import subprocess, sys, demur; subprocess.run([sys.executable, '-c', sys.argv[1], sys.argv[2]], check=True)"
)
CREATE_SESSION = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"


def run_with_empty_home(home, *arguments):
    """Run Python without inherited variables, since ONNX Runtime also disables telemetry where it detects CI."""
    home.mkdir()
    environment = {"HOME": str(home), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, *map(str, arguments)], env=environment, check=True, capture_output=True)


@pytest.mark.parametrize("file_name", ["format-2-int8.demur", "format-2-int8.onnx"])
def test_score_writes_no_device_id(file_name, cell_images, tmp_path):
    output = tmp_path / "scores.csv"
    run_with_empty_home(
        tmp_path / "home", "-m", "demur", "score", FIXTURES / file_name, cell_images / "foreign", "-o", output
    )
    assert len(output.read_text().splitlines()) == 21
    assert list((tmp_path / "home").rglob("*")) == []


def test_child_process_writes_no_device_id(tmp_path):
    graph = FIXTURES / "format-2-int8.onnx"
    run_with_empty_home(tmp_path / "home", "-c", SCORE_IN_CHILD_PROCESS, CREATE_SESSION, graph)
    assert list((tmp_path / "home").rglob("*")) == []
