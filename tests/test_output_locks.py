"""Concurrent runs that write the same output."""

import subprocess
import sys

import pandas as pd
import pytest
from test_distributed import run_torchrun

import demur
from demur import DemurError
from demur.inference.job import ScoringJob
from demur.training.trainer import TrainingCheckpoint
from demur.utils.outputs import lock_output

LOCK_HOLDER_SCRIPT = """
import pathlib, sys
from demur.utils.outputs import lock_output
with lock_output(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


def test_concurrent_score_is_rejected_and_first_completes(run_cli, guard_file, cell_images, tmp_path, monkeypatch):
    command = ["score", guard_file, cell_images / "test", "-o", tmp_path / "out.csv"]
    score_batch, results = ScoringJob.score_batch, []

    def run_concurrent_commands(self, batch):
        monkeypatch.setattr(ScoringJob, "score_batch", score_batch)
        results.extend([run_cli(*command), run_cli(*command, "--resume")])
        return score_batch(self, batch)

    monkeypatch.setattr(ScoringJob, "score_batch", run_concurrent_commands)
    assert run_cli(*command).returncode == 0
    assert [(result.returncode, "another run is writing" in result.stderr) for result in results] == [(2, True)] * 2
    assert len(pd.read_csv(tmp_path / "out.csv")) == 80
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]


def test_killed_process_releases_lock(run_cli, guard_file, cell_images, tmp_path):
    command = ["score", guard_file, cell_images / "foreign", "-o", tmp_path / "out.csv", "--resume"]
    holder_command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, tmp_path / "out.csv"]
    with subprocess.Popen(holder_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert "another run is writing" in run_cli(*command).stderr
        holder.kill()
    assert run_cli(*command).returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]


def test_concurrent_train_is_rejected(cell_images, tiny_backbone_options, tmp_path, monkeypatch):
    options, errors = {"epochs": 1, "detectors": "energy", "output": tmp_path / "g", **tiny_backbone_options}, []

    def train_concurrently(*_):
        with pytest.raises(DemurError, match="another run is writing") as error:
            demur.train(cell_images / "train", **options)
        errors.append(error)

    monkeypatch.setattr(TrainingCheckpoint, "save", train_concurrently)
    guard = demur.train(cell_images / "train", **options)
    assert errors
    assert demur.load(tmp_path / "g").id == guard.id
    assert not list(tmp_path.glob("*.lock"))


def test_symlink_shares_lock_with_target(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with lock_output(tmp_path / "out"), pytest.raises(DemurError, match="another run"), lock_output(tmp_path / "link"):
        pass


def test_torchrun_respects_lock(guard_file, cell_images, tmp_path):
    with lock_output(tmp_path / "out.csv"):
        result = run_torchrun("score", guard_file, cell_images / "foreign", "-o", tmp_path / "out.csv")
    assert "another run is writing" in result.stderr
    assert not list(tmp_path.iterdir())
