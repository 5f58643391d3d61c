"""The command line: options, exit statuses, output files and the demo."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from dicom_factory import make_dicom, save_dicom
from PIL import Image

import demur
from demur.inference.job import ScoringJob

TINY_BACKBONE_ARGUMENTS = ["--backbone", "test_resnet", "--weights", "none", "--size", "32"]


def test_help_does_not_import_torch():
    code = "import sys, demur.cli.app as c; c.app(['fit', '--help'], standalone_mode=False)"
    code += "; assert 'torch' not in sys.modules"
    assert (
        "--hold-out" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


def test_fit_info_calibrate_score(run_cli, cell_images, tmp_path):
    options = ["--hold-out", "Round", "--window", "-600,1500", *TINY_BACKBONE_ARGUMENTS]
    assert run_cli("fit", cell_images / "train", "-o", tmp_path / "a", *options).returncode == 0
    assert "centre -600, width 1500" in run_cli("info", tmp_path / "a").stdout
    assert (
        run_cli("calibrate", tmp_path / "a", cell_images / "val", "-o", tmp_path / "b", "--false-alarm", 0.1).returncode
        == 0
    )
    info = json.loads(run_cli("info", tmp_path / "b", "--json").stdout)
    assert (info["classes"], info["false_alarm"], info["calibration"]["image"]) == (["granular", "lobed"], 0.1, 80)
    result = run_cli("score", tmp_path / "b", cell_images / "foreign")
    assert result.stdout.splitlines()[0] == "path,frame,decision,label,confidence,score,p_value,reason,score_fusion"
    assert (result.returncode, result.stdout.count(",defer,")) == (0, 20)
    assert "0 accepted, 20 deferred" in result.stderr


def test_user_model_from_a_file(run_cli, cell_images, model, tmp_path):
    spec = f"{Path(__file__).with_name('tiny_model.py')}:TinyCNN"
    torch.save(model.state_dict(), tmp_path / "w.pt")
    options = ["--model", spec, "--weights", tmp_path / "w.pt", "--calibrate-on", cell_images / "val", "--size", 32]
    assert run_cli("fit", cell_images / "train", "-o", tmp_path / "g", *options).returncode == 0
    assert "--model" in run_cli("score", tmp_path / "g", cell_images / "test").stderr
    rows = pd.read_csv(
        io.StringIO(run_cli("score", tmp_path / "g", cell_images / "test" / "round", "--model", spec).stdout)
    )
    assert rows["label"].mode()[0] == "round"


def test_formula_like_names_are_escaped_and_errors_set_the_status(
    run_cli, guard_file, cell_images, tmp_path, monkeypatch
):
    names = ["=SUM(1).png", "é a,b.png", '<b>"x".png', "@a.png", "a\rb.png"]
    for name in names:
        shutil.copy(next((cell_images / "test" / "round").iterdir()), tmp_path / name)
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["file", "label", "age"], *([name, "=1+1", "-3"] for name in [*names, "gone"])])
    monkeypatch.chdir(tmp_path)
    assert run_cli("score", guard_file, "t.csv", "-o", "out.csv", "--keep", "label,Age").returncode == 1
    with Path("out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["path"] for row in rows] == ["'=SUM(1).png", *names[1:3], "'@a.png", names[4], "gone"]
    assert {(row["kept_label"], row["Age"]) for row in rows} == {("'=1+1", "-3")}
    assert [row["decision"] == "error" for row in rows] == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("score {guard} {test} -o {guard}", "also an input"),
        ("score {guard} {test} -o {test}/round/synthetic_000.png", "also an input"),
        ("fit {test} -o {test}/round/synthetic_000.png", "also an input"),
        ("calibrate {guard} {test} -o {guard}", "also an input"),
        ("score {guard} {test} -o {guard}.memory", "also an input"),
        ("export {guard} -o {guard}", "also an input"),
        ("explain {guard} {test} -o {test}/round", "of their own"),
        ("evaluate {guard} {test} --report {out}/missing/r.html", "does not exist"),
        ("evaluate {guard} {test} --unknown {test}", "NAME=INPUT"),
        ("fit {test} -o {out}", "is a directory"),
        ("fit {out} -o {out}/g", "no images"),
        ("fit {test}/round -o {out}/g", "subdirectory per class"),
        ("fit {test} -o {out}/g --size big", "--size"),
        ("fit {test} -o {out}/g --std 0", "--std"),
        ("fit {test} -o {out}/g --window 40", "--window"),
        ("fit {test} -o {out}/g --backbone nope", "--backbone"),
        ("fit {test} -o {out}/g --model nope --unseen", "file.py:function"),
        ("score {guard} {out}/nothing", "does not exist"),
        ("score {guard} {out}/nothing.png", "does not exist"),
        ("score {test} {test}", "not a file"),
        ("score {guard} {test} --per patient", "choose from"),
        ("score {guard} {test} --keep Nope", "neither a column"),
        ("score {guard} {test} --device cuda:99", "not available"),
        ("score {guard} {test} --batch-size 0", "--batch-size"),
        ("score {guard} {test} --resume", "needs --output"),
        ("drift {guard} {test} --level 5", "--level"),
        ("benchmark nope", "medmnist"),
    ],
)
def test_invalid_arguments_print_a_message_and_write_nothing(
    arguments, message, run_cli, guard_file, cell_images, tmp_path
):
    result = run_cli(*arguments.format(guard=guard_file, test=cell_images / "test", out=tmp_path).split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_interrupted_score_resumes(run_cli, guard_file, cell_images, tmp_path, monkeypatch):
    command = ["score", guard_file, cell_images / "test", "--batch-size", 1, "-o"]
    run_cli(*command, tmp_path / "whole.csv")
    (tmp_path / "out.csv").write_text("earlier")
    batches, score_batch = [], ScoringJob.score_batch

    def score_until_interrupted(self, batch):
        batches.append(batch)
        if len(batches) == 50:
            raise KeyboardInterrupt
        return score_batch(self, batch)

    monkeypatch.setattr(ScoringJob, "score_batch", score_until_interrupted)
    assert run_cli(*command, tmp_path / "out.csv").returncode == 130
    assert (tmp_path / "out.csv").read_text() == "earlier"
    journal = tmp_path / "out.csv.partial"
    journal.write_bytes(journal.read_bytes()[:-20])
    assert "other files" in run_cli(*command, tmp_path / "out.csv", cell_images / "foreign", "--resume").stderr
    assert run_cli(*command, tmp_path / "out.csv", "--resume").returncode == 0
    assert len(batches) == 50 + 80 - 47
    assert (tmp_path / "out.csv").read_text() == (tmp_path / "whole.csv").read_text()
    assert not journal.exists()


def test_journal_holds_no_patient_id(run_cli, guard_file, tmp_path, monkeypatch):
    save_dicom(
        make_dicom(np.eye(8, dtype=np.uint8), PatientID="SECRET", SeriesInstanceUID="1.777888"), tmp_path / "a.dcm"
    )
    monkeypatch.setattr("demur.inference.journal.write_csv", lambda *_: sys.exit(9))
    run_cli("score", guard_file, tmp_path / "a.dcm", "-o", tmp_path / "out.csv")
    journal = (tmp_path / "out.csv.partial").read_text()
    assert [word in journal for word in ("a.dcm", "SECRET", "1.777888")] == [True, False, False]


def test_preview(run_cli, cell_images, tmp_path):
    assert run_cli("preview", cell_images / "foreign", "-o", tmp_path / "a.png").returncode == 0
    assert (
        run_cli(
            "preview", cell_images / "val", "--recipes", "--outliers", cell_images / "foreign", "-o", tmp_path / "b.png"
        ).returncode
        == 0
    )
    assert [Image.open(tmp_path / name).size for name in ("a.png", "b.png")] == [(1320, 2 * 148), (1056, 6 * 148)]


def test_demo(run_cli, tmp_path):
    result = run_cli("demo", "-o", tmp_path)
    metrics = json.loads((tmp_path / "evaluation.json").read_text())
    assert "synthetic" in result.stdout
    assert "synthetic" in (tmp_path / "report.html").read_text()
    assert metrics["balanced_accuracy"] > 0.9
    for detector in ("fusion", "energy", "gram-star"):
        assert all(ood_set["detectors"][detector]["auroc"] > 0.9 for ood_set in metrics["unknown"].values())
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 280
    discoveries = pd.read_csv(tmp_path / "found.csv")
    assert discoveries["found"][discoveries["path"].str.contains("infected")].mean() > 0.3
    assert "something else" in (tmp_path / "found.html").read_text()
    assert demur.load(tmp_path / "learned.demur").memory.exemplars.size >= 5
    before, after = map(int, re.search(r"old guard defers (\d+), and the new one (\d+)", result.stdout).groups())
    assert after >= max(before, 30)


def test_stored_per_class_setting_can_be_overridden(run_cli, cell_images, tmp_path):
    run_cli("fit", cell_images / "train", "-o", tmp_path / "guard", "--per-class", *TINY_BACKBONE_ARGUMENTS)
    guard, images = demur.load(tmp_path / "guard"), cell_images / "val"
    for flags, per_class in (([], True), (["--no-per-class"], False)):
        rows = pd.read_csv(io.StringIO(run_cli("score", tmp_path / "guard", images, *flags).stdout))
        np.testing.assert_allclose(rows["p_value"], guard.score(images, per_class=per_class)["p_value"], atol=1e-5)
        assert not np.allclose(rows["p_value"], guard.score(images, per_class=not per_class)["p_value"], atol=1e-5)
