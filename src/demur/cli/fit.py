"""The commands `fit`, `train` and `demo`. Each imports what it needs when it runs, so that `--help` is fast."""

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import demur
from demur.cli.common import Data, OutputGuard, add_options, print_result
from demur.options import FittingKeywords, build_options
from demur.utils.console import logger


@add_options("backbone", "model", "weights", "classes", "unseen", "multi_label", "transform_input", FittingKeywords)
def run_fit(data: Data, output: OutputGuard, **keywords: Any) -> None:
    """Make a guard on a frozen pretrained network, or around your own classifier."""
    start_time = time.monotonic()
    source = _load_checked_data(data, output, keywords)
    keywords.pop("embeddings", None)  # the source holds them
    guard = demur.fit(source, **keywords)
    guard.save(output)
    report_new_guard(guard, output, start_time)


@add_options(
    *("backbone", "weights", "recipe", "epochs", "learning_rate", "outliers", "resume"),
    FittingKeywords,
    exclude=["embeddings"],
)
def run_train(data: Data, output: OutputGuard, **keywords: Any) -> None:
    """Train a classifier with a recipe, and make a guard of it."""
    start_time = time.monotonic()
    guard = demur.train(_load_checked_data(data, output, keywords), output=output, **keywords)
    report_new_guard(guard, output, start_time)


def run_demo(
    output: Annotated[str, Option("-o", "--output", metavar="DIR", help="The directory to write.")] = "demur-demo",
) -> None:
    """Generate synthetic cells, then fit, score, discover and learn. Needs no download."""
    from demur import demo

    print_result(demo.run_demo(Path(output)))


def _load_checked_data(data: str, output: str, keywords: dict[str, Any]) -> Any:
    """Return the listed training data, after checking that `output` is none of the command's inputs."""
    from demur.cli import files
    from demur.data.sources import load_labeled_data
    from demur.data.tables import TableOptions

    table_options = build_options(TableOptions, keywords)
    source = load_labeled_data(data, table_options, allow_unlabeled="model" in keywords)
    other_data = map(keywords.get, ("calibrate_on", "tune_on", "outliers"))
    other_sources = (files.expand_directory(path, table_options) for path in other_data)
    files.check_guard_output(output, source, *map(keywords.get, ("weights", "model", "backbone")), *other_sources)
    return source


def report_new_guard(guard: "demur.Guard", output: str, start_time: float) -> None:
    """Print the guard's calibration summary, and log where it was written."""
    print_result(str(guard.summary()))
    logger.info(
        f"Wrote {output} (id {guard.id}) in {time.monotonic() - start_time:.0f} s: {len(guard.classes)} classes, "
        f"{', '.join(guard.detectors)}, set to defer {100 * guard.false_alarm:g}% of in-distribution images "
        f"(calibrated on {guard.info()['calibration']['image']})"
    )
