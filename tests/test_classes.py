"""The mapping from labels to class indices."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import demur
from demur import DemurError
from demur.data.classes import Classes


def test_spellings_merge_under_most_frequent_name():
    classes = Classes.from_labels(["Naevus", "naevus ", "Naevus", "mélanome", "me\u0301lanome", "mélanome"])
    assert classes.names == ("Naevus", "mélanome")
    assert classes.encode(["NAEVUS", "me\u0301lanome", "other", None, ("Naevus",)]).tolist() == [0, 1, -1, -1, -1]
    assert Classes.from_labels(["10", "9"]).names == ("9", "10")


@pytest.mark.parametrize(
    ("labels", "output_names", "expected"),
    [
        (["0", "2"], ["a", "b", "c"], [0, 2]),
        (["0", "1", "2"], ["1", "2", "3"], [0, 1, 2]),
        (["0", "1"], ["1", "0"], [1, 0]),
        (["B", "a"], ["a", "b"], [1, 0]),
    ],
)
def test_integer_labels_are_indices_unless_they_are_output_names(labels, output_names, expected):
    assert Classes.from_labels(labels).match_model_outputs(output_names).encode(labels).tolist() == expected


def test_numbered_directories_in_python(model, guard, cell_images, tmp_path):
    for split in ("train", "val"):
        for index, name in enumerate(guard.classes):
            shutil.copytree(cell_images / split / name, tmp_path / split / str(index))
    demur.fit(tmp_path / "train", model=model, classes="a,b,c", unseen=True, size=32).save(tmp_path / "guard")
    user_model_guard = demur.load(tmp_path / "guard", model).calibrate(tmp_path / "val")
    result = demur.evaluate(user_model_guard, tmp_path / "val")
    assert list(result["per_class"]) == ["a", "b", "c"]
    assert result["balanced_accuracy"] > 0.9
    with pytest.raises(DemurError, match="none of the labels"):  # a backbone guard defines no class numbering
        demur.evaluate(guard, tmp_path / "val")


def test_numbered_directories_in_cli(model, guard, cell_images, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, name in enumerate(guard.classes):
        shutil.copytree(cell_images / "val" / name, f"data/{index}")
    torch.save(model.state_dict(), "w.pt")
    Path("model.py").write_text("from tiny_model import TinyCNN as build\n")
    for command in (
        "fit data -o a --weights w.pt --classes a,b,c --unseen --size 32",
        "calibrate a data -o b",
        "evaluate b data --json e.json",
    ):
        result = run_cli(*command.split(), "--model", "model.py:build")
        assert result.returncode == 0, result.stderr
    metrics = json.loads(Path("e.json").read_text())
    assert list(metrics["per_class"]) == ["a", "b", "c"]
    assert metrics["balanced_accuracy"] > 0.9
