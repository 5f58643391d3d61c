"""The time and memory that demur's commands take, start-up included. Guards are fitted on DATA/skin/train.csv."""

import io
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import demur
from benchmarks.common import (
    TINY_BACKBONE,
    DataDirectory,
    TinyModel,
    get_work_directory,
    measure_command,
    print_table,
    start_timing,
    time_call,
    to_flags,
    write_jpeg_dataset,
)
from benchmarks.service_harness import ServiceProcess

CLIENT_COUNT = 8
_PYTHON_API_PROGRAM = """
import sys, timeit, demur
guard, paths = demur.load(sys.argv[1]), sys.argv[2:]
guard.score(paths[:16])
print(min(timeit.repeat(lambda: guard.score(paths[0]), number=1)), timeit.timeit(lambda: guard.score(paths), number=1))
"""


class Installation(NamedTuple):
    """A version of demur, selected by the environment of its processes, and the path of the guard that it fits."""

    guard_path: Path
    environment: Mapping[str, str] = os.environ

    def time_fit(self, data: Path, tiny_model: bool) -> float:
        """Fit and save the guard, and return the seconds taken."""
        flags = to_flags({"images": data / "skin" / "images"} | (TINY_BACKBONE if tiny_model else {}))
        arguments = "fit", data / "skin" / "train.csv", "-o", self.guard_path, *flags
        return measure_command(*arguments, environment=self.environment).seconds

    def time_python(self, paths: list[Path]) -> tuple[float, float]:
        """Return the seconds to score one image and all `paths`, with a guard that is loaded and warm."""
        arguments = [sys.executable, "-c", _PYTHON_API_PROGRAM, self.guard_path, *paths]
        single, batch = subprocess.check_output(arguments, env=self.environment).split()
        return float(single), float(batch)

    def time_command_line(self, paths: list[Path]) -> tuple[float, float]:
        """Return the seconds that `demur score` takes for one image and for all `paths`."""
        score = partial(measure_command, "score", self.guard_path, environment=self.environment)
        return min(score(paths[0]).seconds for _ in range(3)), score(*paths).seconds

    def time_http(self, paths: list[Path]) -> tuple[float, float]:
        """Return the seconds for one request, and for all `paths` from concurrent clients, one image per request."""
        with (
            ServiceProcess(self.guard_path, environment=self.environment) as service,
            ThreadPoolExecutor(CLIENT_COUNT) as pool,
        ):

            def post(path: Path) -> None:
                service.client.post("/score", files={"files": path.read_bytes()}).raise_for_status()

            return time_call(partial(post, paths[0]), 5), time_call(lambda: list(pool.map(post, paths)))


def _list_images(data: Path, count: int) -> list[Path]:
    return sorted((data / "skin" / "images").glob("*.jpg"))[:count]


def _fit_current_guard(data: Path, tiny_model: bool) -> Path:
    installation = Installation(get_work_directory() / "current.demur")
    installation.time_fit(data, tiny_model)
    return installation.guard_path


def run_release(
    data: DataDirectory, commit: str = "3c98cda", image_count: int = 256, tiny_model: TinyModel = False
) -> None:
    """Time the default guard through Python, the command line and HTTP, at COMMIT and in the working tree."""
    start_timing()
    directory, paths = get_work_directory(), _list_images(data, image_count)
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as source_files:
        source_files.extractall(directory / "release", filter="data")
    installations = [
        Installation(directory / "release.demur", os.environ | {"PYTHONPATH": str(directory / "release" / "src")}),
        Installation(directory / "current.demur"),
    ]
    timings = {"`fit`": [installation.time_fit(data, tiny_model) for installation in installations]}
    for interface, measure in {
        "Python": Installation.time_python,
        "Command line": Installation.time_command_line,
        "HTTP": Installation.time_http,
    }.items():
        single, batch = zip(*(measure(installation, paths) for installation in installations), strict=True)
        timings |= {f"{interface}, 1 image": single, f"{interface}, {len(paths)} images": batch}
    rows = [[name, f"{old:.3g}", f"{new:.3g}", f"{old / new:.1f}×"] for name, (old, new) in timings.items()]
    print_table("Seconds with the default guard", [["", commit, "Working tree", "Speedup"], *rows])


def _write_id_table(data: Path, row_count: int) -> Path:
    """Write a random sample of the in-distribution rows of the skin test table, and return its path."""
    header, *lines = (data / "skin" / "test.csv").read_text().splitlines()
    id_lines = [line for line in lines if not {"df", "vasc"} & set(line.split(","))]
    path = get_work_directory() / f"skin-{row_count}.csv"
    path.write_text("\n".join([header, *np.random.default_rng(0).choice(id_lines, row_count, replace=False)]))
    return path


def run_commands(data: DataDirectory, image_counts: tuple[int, int] = (20, 256), tiny_model: TinyModel = False) -> None:
    """Time the commands other than `fit` and `score`, on a small and a large table."""
    start_timing()
    directory, guard_path = get_work_directory(), _fit_current_guard(data, tiny_model)
    guard, tables = demur.load(guard_path), [_write_id_table(data, count) for count in image_counts]
    # For each command: the Python function of a table, the keywords of both interfaces, and the command's output.
    commands: dict[str, tuple[Callable[..., Any], dict[str, Any], str | None]] = {
        "discover": (partial(demur.discover, guard), {}, "out.csv"),
        "learn": (guard.learn, {}, "new.demur"),
        "evaluate": (partial(demur.evaluate, guard), {}, None),
        "drift": (partial(demur.drift, guard), {}, None),
        "calibrate": (guard.calibrate, {"false_alarm": 0.1}, "new.demur"),
        "explain": (lambda table, **keywords: demur.explain(guard, table, directory / "maps", **keywords), {}, "maps"),
        "audit": (demur.audit, TINY_BACKBONE if tiny_model else {}, "out.csv"),
    }
    small_count, large_count = image_counts
    rows = [["", f"Command, {small_count}", f"Python, {small_count}", f"Command, {large_count}"]]
    for name, (function, options, output) in commands.items():
        keywords = options | {"images": data / "skin" / "images"}
        prefix = [name] if name == "audit" else [name, guard_path]
        flags = to_flags(keywords | ({"output": directory / output} if output else {}))
        durations = (
            measure_command(*prefix, tables[0], *flags).seconds,
            time_call(partial(function, tables[0], **keywords)),
            measure_command(*prefix, tables[1], *flags).seconds,
        )
        rows.append([name, *(f"{duration:.1f}" for duration in durations)])
    onnx_path = directory / "guard.onnx"
    rows.append(["info", f"{measure_command('info', guard_path).seconds:.1f}", "", ""])
    rows.append(["export", f"{measure_command('export', guard_path, '-o', onnx_path).seconds:.1f}", "", ""])
    small, large = (measure_command("score", onnx_path, *_list_images(data, count)).seconds for count in image_counts)
    print_table("Seconds, by the number of images", [*rows, ["score FILE.onnx", f"{small:.1f}", "", f"{large:.1f}"]])
    print_help = partial(subprocess.check_output, [sys.executable, "-m", "demur", "--help"])
    print(f"\ndemur --help: {time_call(print_help, 3):.2f} s")


def run_archive(data: DataDirectory, row_count: int = 1_000_000, tiny_model: TinyModel = False) -> None:
    """Time the first output row of `demur score` on a large .npz file."""
    start_timing()
    guard_path, archive_path = _fit_current_guard(data, tiny_model), get_work_directory() / "archive.npz"
    images = np.random.default_rng(0).integers(256, size=(1000, 28, 28), dtype=np.uint8)
    np.savez(
        archive_path, test_images=np.resize(images, (row_count, 28, 28)), test_labels=np.zeros((row_count, 1), int)
    )
    start, arguments = time.perf_counter(), [sys.executable, "-u", "-m", "demur", "score", guard_path, archive_path]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
        for _ in ("header", "first row"):
            next(process.stdout)
        print(f"\nThe first of {row_count:,} rows of an .npz file takes {time.perf_counter() - start:.1f} s")
        process.kill()


def run_memory(image_counts: tuple[int, int] = (1000, 10_000), backbone: str = "resnet18", size: int = 96) -> None:
    """Measure how the peak memory of `fit` and `score` grows with the number of images."""
    start_timing()
    guard_path, peaks = get_work_directory() / "memory.demur", {"fit": [], "score": []}
    flags = to_flags({"backbone": backbone, "weights": "none", "size": size})
    for count in image_counts:
        root = write_jpeg_dataset(count, size).root
        peaks["fit"].append(measure_command("fit", root, "-o", guard_path, *flags).peak_megabytes)
        peaks["score"].append(
            measure_command("score", guard_path, root, "-o", guard_path.with_suffix(".csv")).peak_megabytes
        )
    header = ["Command", *(f"{count:,} images" for count in image_counts), "Growth"]
    rows = [
        [name, f"{small:.0f}", f"{large:.0f}", f"{large / small - 1:+.0%}"] for name, (small, large) in peaks.items()
    ]
    print_table(f"Peak megabytes with fusion on {backbone} at {size} px", [header, *rows])
