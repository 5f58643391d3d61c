"""How many decisions and labels change between precisions, and between a guard and its exported file."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

import demur
from benchmarks.common import get_work_directory
from demur.calibration.agreement import format_agreement
from demur.data.decoding import decode_frames
from demur.data.sources import load_inputs
from demur.data.tables import TableOptions
from demur.guard import get_predictor
from demur.utils.onnx_runtime import create_onnx_session

GuardPath = Annotated[Path, typer.Argument(metavar="GUARD")]
ImageDirectory = Annotated[Path, typer.Argument(metavar="IMAGES", help="Test images, of known and unknown classes.")]
Step = Annotated[int, typer.Option(help="Use every STEP-th image.")]

# (batch size, threads, graph optimizations)
_SESSION_SETTINGS = ((1, 1, True), (7, 2, True), (64, 4, True), (16, 1, False))


def _list_images(directory: Path, step: int) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())[::step]


def _print_changes(name: str, expected: pd.DataFrame, actual: pd.DataFrame) -> None:
    decisions, labels = ((expected[column] != actual[column]).sum() for column in ("decision", "label"))
    difference = np.abs(expected["p_value"] - actual["p_value"]).max()
    print(f"{name}: {decisions} decisions and {labels} labels of {len(expected)} differ; p-values by {difference:.2g}")


def run_precision(guard_path: GuardPath, images: ImageDirectory, step: Step = 1) -> None:
    """Count the decisions and labels that differ between int8 and float32, beside the estimate of `fit`."""
    guard, paths = demur.load(guard_path, memory=False), _list_images(images, step)
    if estimate := guard.info()["history"].get("int8_agreement"):
        print(f"Estimated by fit: {format_agreement(estimate)}")
    _print_changes("int8", *(guard.score(paths, precision=name, device="cpu") for name in ("fp32", "int8")))


def run_export(guard_path: GuardPath, images: ImageDirectory, step: Step = 1) -> None:
    """Compare a guard with its exported file, in demur and in plain ONNX Runtime under several settings."""
    guard, paths = demur.load(guard_path), _list_images(images, step)
    onnx_path, expected = get_work_directory() / "guard.onnx", guard.score(paths, device="cpu")
    print(f"Exported in {demur.export(guard, onnx_path).precision}")
    _print_changes("demur score", expected, demur.load(onnx_path).score(paths))
    frames = decode_frames(enumerate(load_inputs(paths, TableOptions()).items), get_predictor(guard).preprocessing, 0)
    pixels = np.stack([np.broadcast_to(frame.pixels, (*frame.pixels.shape[:2], 3)) for frame in frames])
    for batch_size, thread_count, optimize in _SESSION_SETTINGS:
        session = create_onnx_session(onnx_path.read_bytes(), thread_count, optimize)
        batches = np.split(pixels, range(batch_size, len(pixels), batch_size))
        outputs = [session.run(["probabilities", "p_value"], {"images": batch}) for batch in batches]
        probabilities, p_values = map(np.concatenate, zip(*outputs, strict=True))
        actual = {
            "decision": np.where(p_values <= guard.false_alarm, "defer", "accept"),
            "label": np.array(guard.classes)[probabilities.argmax(1)],
            "p_value": p_values,
        }
        name = f"batches of {batch_size}, {thread_count} threads" + ("" if optimize else ", no graph optimizations")
        _print_changes(name, expected, pd.DataFrame(actual))
