"""The demo: fit, score, discover and learn on synthetic images, with no download."""

from pathlib import Path
from typing import Any

import pandas as pd

from demur.demo import synthetic
from demur.discovery.discover import discover
from demur.errors import DemurError
from demur.evaluation.evaluate import evaluate
from demur.guard import Guard
from demur.training.train import train
from demur.training.trainer import get_checkpoint_path
from demur.utils.console import logger
from demur.utils.outputs import make_directory, write_dataframe, write_text

_NOTICE = "These images are synthetic: demur generated them for its demo. They are not medical data.\n"
_GUARD_FILES = ("demo.demur", "demo.demur.memory", "learned.demur", "learned.demur.memory")
_OUTPUT_NAMES = ("images", *_GUARD_FILES, "scores.csv", "evaluation.json", "report.html", "found.csv", "found.html")
_REVIEW_COUNT = 10
# The recipe's margins take some hundreds of steps to meet, which a network of this size does in seconds.
_TINY_BACKBONE: dict[str, Any] = {"backbone": "test_resnet", "weights": "none", "size": 64, "precision": "fp32"}


def run_demo(directory: Path) -> str:
    """Write all outputs into `directory`, and return the text to print."""
    notice = directory / "SYNTHETIC.txt"
    if not notice.exists() and (existing := [name for name in _OUTPUT_NAMES if (directory / name).exists()]):
        raise DemurError(
            f"{directory / existing[0]} is not from an earlier demo and would be overwritten; choose another -o"
        )
    images = make_directory(directory / "images")
    write_text(notice, _NOTICE)
    logger.info("Generating synthetic cell-like images; they are not medical data")
    training_data = synthetic.write_images(images / "train", synthetic.ID_CLASSES, 125, seed=0)
    calibration = synthetic.write_images(images / "calibration", synthetic.ID_CLASSES, 130, seed=6)
    get_checkpoint_path(directory / "demo.demur").unlink(missing_ok=True)  # left by an interrupted demo
    guard = train(
        training_data,
        calibrate_on=calibration,
        recipe="dual",
        detectors="fusion,energy,gram-star",
        output=directory / "demo.demur",
        epochs=15,
        learning_rate=0.005,
        **_TINY_BACKBONE,
    )
    evaluation = _run_scoring(guard, directory)
    discoveries = _run_discovery(guard, directory)
    return (
        f"1. FIT a guard on {', '.join(guard.classes)} cells. Its detector `fusion` decides. Beside it are\n"
        "   Narayanaswamy et al.'s `energy`, for which their recipe `dual` trained the network, and Pacheco et al.'s "
        "`gram-star`.\n\n"
        f"2. SCORE test images, among them a new kind of cell and grey scans.\n\n{evaluation}\n\n"
        f"3. DISCOVER what is new in a batch in which some cells have a subtle change.\n\n"
        f"{discoveries.attrs['summary']}\n\n"
        f"4. LEARN from the first group.\n\n{_run_learning(guard, discoveries, directory)}\n\n"
        "The images are synthetic, so these figures say nothing about real ones.\n"
        f"Open {directory / 'report.html'} and {directory / 'found.html'}. The guards and tables are beside them.\n"
        "On your own images: demur fit DIRECTORY -o my.demur"
    )


def _run_scoring(guard: Guard, directory: Path) -> str:
    test = synthetic.write_images(directory / "images/test", (*synthetic.ID_CLASSES, synthetic.NOVEL_CLASS), 60, seed=1)
    far_ood = synthetic.write_images(directory / "images/foreign", (synthetic.FAR_OOD_CLASS,), 40, seed=2)
    write_dataframe(directory / "scores.csv", guard.score([test, far_ood]))
    result = evaluate(guard, test, {"foreign": far_ood})
    result.save_json(directory / "evaluation.json")
    result.save_report(directory / "report.html", title="Demo on synthetic images")
    return str(result)


def _run_discovery(guard: Guard, directory: Path) -> pd.DataFrame:
    batch = synthetic.write_images(directory / "images/batch", synthetic.ID_CLASSES, 35, seed=3)
    synthetic.write_images(batch, (synthetic.SUBTLE_CLASS,), 25, seed=4)
    discoveries = discover(guard, batch, report=directory / "found.html")
    write_dataframe(directory / "found.csv", discoveries)
    return discoveries


def _run_learning(guard: Guard, discoveries: pd.DataFrame, directory: Path) -> str:
    """Return the result of `learn` on the first cluster. Each image's directory name simulates its review."""
    first_group = discoveries[discoveries["group"] == 1]["path"]
    confirmed = [path for path in first_group if Path(path).parent.name == synthetic.SUBTLE_CLASS][:_REVIEW_COUNT]
    if not confirmed:
        return "None of the changed cells was found, so there is nothing to learn from."
    learned = guard.learn(unknown=confirmed)
    learned.save(directory / "learned.demur")
    new_images = synthetic.write_images(directory / "images/later", (synthetic.SUBTLE_CLASS,), 60, seed=5)
    before, after = ((version.score(new_images)["decision"] == "defer").sum() for version in (guard, learned))
    outcome = f"Of 60 new cells with that change, the old guard defers {before}, and the new one {after}."
    return f"{learned.changes()}\n\n{outcome}"
