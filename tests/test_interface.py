"""The public functions' keywords and messages, and a guard as a Python value."""

import copy
import dataclasses
import inspect
import multiprocessing
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import typer

import demur
from demur import DemurError
from demur.cli.app import app
from demur.evaluation.evaluate import Evaluation
from demur.inference.job import ScoringJob

FUNCTIONS = {name: getattr(demur, name) for name in demur.__all__ if inspect.isfunction(getattr(demur, name))}
FUNCTIONS |= {name: getattr(demur.Guard, name) for name in ("score", "calibrate", "learn", "save", "embed")}
FUNCTIONS |= {name: getattr(Evaluation, name) for name in ("save_json", "save_report")}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_keyword_is_typed_and_documented(name):
    function = FUNCTIONS[name]
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    assert all(
        parameter.kind != parameter.VAR_KEYWORD and parameter.annotation is not parameter.empty
        for parameter in parameters
    )
    assert sorted(re.findall(r"(?m)^    (\w+): \S", function.__doc__)) == sorted(
        parameter.name for parameter in parameters
    )


def test_cli_options_match_python_keywords():
    """All but those that name a command's own files."""
    file_options = {"output", "model", "json", "report", "no_images", "no_paths", "offline", "resume", "guard"}
    commands = typer.main.get_command(app).commands
    for name in commands.keys() & FUNCTIONS.keys():
        options = {parameter.name for parameter in commands[name].params} - file_options
        assert options <= inspect.signature(FUNCTIONS[name]).parameters.keys(), name


def test_mistyped_keyword_suggests_the_closest(guard, cell_images):
    for call, typo, suggestion in (
        (lambda **keywords: demur.fit(cell_images / "train", **keywords), "holdout", "hold_out"),
        (lambda **keywords: demur.train(cell_images / "train", **keywords), "epoch", "epochs"),
        (lambda **keywords: guard.score(cell_images / "test", **keywords), "false_alarm_rate", "false_alarm"),
        (lambda **keywords: guard.calibrate(cell_images / "val", **keywords), "unlabeled", "unlabelled"),
        (lambda **keywords: demur.drift(guard, cell_images / "val", **keywords), "batchsize", "batch_size"),
    ):
        with pytest.raises(DemurError, match=f"no keyword '{typo}'; did you mean '{suggestion}'") as raised:
            call(**{typo: 1})
        assert isinstance(raised.value, TypeError)


def test_messages_use_the_syntax_of_the_interface(run_cli, guard, guard_file, cell_images):
    stderr = run_cli("score", guard_file, cell_images / "test", "--false-alarm", 0.001, "--batch-size", 0).stderr
    assert "--batch-size must be" in stderr
    with pytest.raises(DemurError, match=r"^batch_size= must be"):
        guard.score(cell_images / "test", batch_size=0)
    assert "demur calibrate" in run_cli("score", guard_file, cell_images / "test", "--false-alarm", 0.001).stderr
    with pytest.raises(DemurError, match=r"guard\.calibrate"):
        guard.score(cell_images / "test", false_alarm=0.001)


def test_guard_is_validated_and_immutable(guard):
    with pytest.raises(DemurError, match="needs 9999"):
        dataclasses.replace(guard.state, settings=dataclasses.replace(guard.state.settings, false_alarm=1e-4))
    with pytest.raises(dataclasses.FrozenInstanceError):
        guard.state.precision = "auto"
    guard.info()["history"]["seed"] = 99
    assert guard.info()["history"]["seed"] == 0


def test_guard_can_be_copied_and_pickled_after_scoring(guard, cell_images, model, fit_user_model_guard, tmp_path):
    (tmp_path / "own.py").write_text(Path(__file__).with_name("tiny_model.py").read_text())
    torch.save(model.state_dict(), tmp_path / "w.pt")
    for original in (guard, fit_user_model_guard(model=f"{tmp_path / 'own.py'}:TinyCNN", weights=tmp_path / "w.pt")):
        table = original.score(cell_images / "test")
        for duplicate in (copy.copy(original), copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
            assert duplicate.score(cell_images / "test").equals(table)
            assert duplicate.id == original.id
            assert torch.equal(duplicate.memory.fitting.pooled_features, original.memory.fitting.pooled_features)


FORK_GLOBALS = {}


def score_inherited(directory):
    return FORK_GLOBALS["guard"].score(directory)


def score_loaded(path, directory):
    return demur.load(path).score(directory)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_guard_works_in_worker_processes(method, guard, guard_file, cell_images):
    directory = cell_images / "test"
    expected, FORK_GLOBALS["guard"] = guard.score(directory), guard
    jobs = [(guard.score, [directory]), (score_loaded, [guard_file, directory])]
    for function, arguments in [*jobs, (score_inherited, [directory])] if method == "fork" else jobs[:1]:
        with multiprocessing.get_context(method).Pool(1) as pool:
            actual = pool.apply_async(function, arguments).get(timeout=120)
        assert actual["decision"].equals(expected["decision"])
        assert actual["score"].to_numpy() == pytest.approx(expected["score"], rel=1e-3, abs=1e-2)


def test_guard_works_in_threads(guard, cell_images):
    directories = sorted((cell_images / "test").iterdir())
    with ThreadPoolExecutor(4) as pool:
        assert all(
            table.equals(guard.score(directory))
            for directory, table in zip(directories, pool.map(guard.score, directories), strict=True)
        )


def test_guard_exposes_only_documented_attributes(guard):
    methods = {"calibrate", "changes", "embed", "info", "learn", "save", "score", "summary", "watch", "from_state"}
    properties = {"classes", "detectors", "false_alarm", "id", "memory", "state"}
    assert {name for name in dir(guard) if not name.startswith("_")} == methods | properties


def test_score_resumes_from_python(guard, cell_images, tmp_path, monkeypatch):
    inputs, output = cell_images / "test", tmp_path / "scores.csv"
    expected, score_batch, batch_sizes = guard.score(inputs, batch_size=10), ScoringJob.score_batch, []

    def score_until_interrupted(job, batch):
        batch_sizes.append(len(batch))
        if len(batch_sizes) == 6:
            raise KeyboardInterrupt
        return score_batch(job, batch)

    monkeypatch.setattr(ScoringJob, "score_batch", score_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        guard.score(inputs, output=output, batch_size=10)
    assert not output.exists()
    table = guard.score(inputs, output=output, resume=True, batch_size=10)
    assert sum(batch_sizes[6:]) == 80 - 49  # the last item in the journal is scored again
    pd.testing.assert_frame_equal(table, expected, rtol=1e-3, atol=1e-3)
    assert pd.read_csv(output)["decision"].tolist() == expected["decision"].tolist()
    assert list(tmp_path.iterdir()) == [output]


def test_score_rejects_unsafe_output_options(guard, cell_images, tmp_path):
    image = next((cell_images / "foreign").glob("*/*"))
    with pytest.raises(DemurError, match="also an input"):
        guard.score(image, output=image)
    with pytest.raises(DemurError, match="needs output="):
        guard.score(image, resume=True)
    with pytest.raises(DemurError, match="given as paths"):
        guard.score(np.zeros((2, 32, 32, 3), np.uint8), output=tmp_path / "scores.csv", resume=True)
