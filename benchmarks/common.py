"""Helpers that several benchmarks share: models, synthetic files, timers and tables."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import typer
from PIL import Image

from demur.benchmarking.caching import PooledFeatureCache
from demur.data.image_options import ImageOptions
from demur.demo import synthetic
from demur.models.extractor import Extractor, ModelRequest
from demur.models.registry import open_extractor
from demur.models.runtime import TorchRuntime, supports_bfloat16
from demur.utils.console import TextTable, format_markdown_table

type Metrics = dict[str, float]

DEVICE = TorchRuntime().get_device()
# Faster hardware needs more images for a stable timing.
WORKLOAD_SCALE = (
    128 if DEVICE.type == "cuda" else max(1, torch.get_num_threads() // 2) * (1 + supports_bfloat16(DEVICE))
)
TINY_BACKBONE = {"backbone": "test_resnet", "weights": "none", "size": 32}
TinyModel = Annotated[
    bool, typer.Option("--tiny-model", help="Use a tiny network with random weights, to check that the benchmark runs.")
]
DataDirectory = Annotated[Path, typer.Argument(help="The data directory that docs/results.md describes.")]

# A child inherits its parent's peak RSS, so the command is started from this small intermediate process.
_PEAK_MEMORY_PROGRAM = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class JpegDataset(NamedTuple):
    """A directory with one sub-directory per class, and its files."""

    root: Path
    paths: list[Path]


class CommandCost(NamedTuple):
    """The wall-clock time and peak resident memory of a command."""

    seconds: float
    peak_megabytes: float


@cache
def get_work_directory() -> Path:
    """Return a temporary directory that is deleted when the process exits."""
    directory = tempfile.mkdtemp(prefix="demur-benchmark-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def open_cached_backbone(tiny_model: bool) -> Extractor:
    """Return the default backbone, or a tiny one, wrapped so that it processes each image only once."""
    request = ModelRequest(None, is_backbone=True)
    if tiny_model:
        request = ModelRequest("test_resnet", is_backbone=True, weights="none", image_options=ImageOptions(size=32))
    return PooledFeatureCache().wrap(open_extractor(request))


@cache
def write_jpeg_dataset(count: int, size: int, class_count: int = 3) -> JpegDataset:
    """Write `count` distinct synthetic images of `size` × `size` pixels, assigned to the classes round-robin."""
    rng, root = np.random.default_rng(0), get_work_directory() / f"{count}-{size}-{class_count}"
    templates = [
        np.asarray(synthetic.draw_image(synthetic.ID_CLASSES[index % 3], rng, min(size, 224)))
        for index in range(min(count, 99))
    ]
    paths = [root / str(index % class_count) / f"{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.roll(templates[index % len(templates)], divmod(index // len(templates), 11), (0, 1))
        Image.fromarray(pixels).resize((size, size)).save(path, quality=90)
    return JpegDataset(root, paths)


def time_call(function: Callable[[], Any], repeats: int = 1) -> float:
    """Return the shortest wall-clock time of `repeats` calls in seconds, including queued CUDA work."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_command(*arguments: Any, environment: Mapping[str, str] = os.environ) -> CommandCost:
    """Run `demur ARGUMENTS` in a new process and return its cost, start-up included."""
    start, command = time.perf_counter(), [sys.executable, "-m", "demur", *map(str, arguments)]
    peak_kilobytes = subprocess.check_output([sys.executable, "-c", _PEAK_MEMORY_PROGRAM, *command], env=environment)
    return CommandCost(time.perf_counter() - start, int(peak_kilobytes) / 1024)


def to_flags(keywords: Mapping[str, Any]) -> list[str]:
    """Return the command-line options for keywords of the Python API. A value of True becomes a bare flag."""
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in keywords.items()]


def start_timing() -> None:
    """Seed torch, so that random weights repeat, and print the hardware that the timings depend on."""
    torch.manual_seed(0)
    bfloat16 = "bfloat16" if TorchRuntime(precision="auto").resolve_precision() == "bf16" else "no bfloat16"
    print(f"{DEVICE}, {torch.get_num_threads()} threads, {bfloat16}, torch {torch.__version__}")


def average_metrics(results: Iterable[Metrics]) -> Metrics:
    """Return the mean of each metric over the results that contain it."""
    values: dict[str, list[float]] = {}
    for metrics in results:
        for name, value in metrics.items():
            values.setdefault(name, []).append(value)
    return {name: float(np.mean(samples)) for name, samples in values.items()}


def format_speedup(rate: float, baseline_rate: float) -> str:
    """Return the baseline's rate followed by demur's speedup over it, such as "17.7 (2.1×)"."""
    return f"{baseline_rate:.1f} ({rate / baseline_rate:.1f}×)"


def print_table(title: str, rows: TextTable) -> None:
    """Print a title and a Markdown table whose first row is the header."""
    print(f"\n{title}\n\n{format_markdown_table(rows)}", flush=True)
