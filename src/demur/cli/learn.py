"""The commands `learn` and `calibrate`, which derive a new guard from an existing one, and compare the two."""

import time
from typing import Annotated, Any

from typer import Argument, Option

import demur
from demur.cli import common
from demur.cli.common import add_options, print_result
from demur.cli.compare import write_comparison
from demur.cli.fit import report_new_guard
from demur.options import LearningKeywords, ScoringKeywords, build_options
from demur.utils.console import logger


@add_options("skip_bad", LearningKeywords, exclude=["group_column", "group_pattern"])
def run_learn(
    guard: common.GuardFile,
    output: common.OutputGuard,
    data: Annotated[
        str | None,
        Argument(metavar="[DATA]", help="Reviewed images with labels, of known or new classes; or a store of cases."),
    ] = None,
    unknown: Annotated[
        list[str] | None, Option(metavar="INPUT", help="Out-of-distribution examples to defer; repeatable.")
    ] = None,
    json: common.ComparisonJson = None,
    report: common.ComparisonReport = None,
    no_images: common.NoImages = False,
    no_paths: common.NoPaths = False,
    model: common.UserModel = None,
    **keywords: Any,
) -> None:
    """Make a new guard that has learned from reviewed images. It needs no training image."""
    from demur.cases.repository import is_case_store
    from demur.cli import files
    from demur.data.sources import load_inputs
    from demur.data.tables import TableOptions
    from demur.guard import get_comparison

    start_time, table_options = time.monotonic(), build_options(TableOptions, keywords)
    reviewed = data if data is None or is_case_store(data) else load_inputs(data, table_options)
    exemplars = load_inputs(unknown, table_options if data is None else TableOptions()) if unknown else None
    _check_outputs(output, json, report, *files.list_guard_files(guard, model), reviewed, exemplars)
    new_guard = demur.load(guard, model).learn(data, unknown or None, **keywords)
    new_guard.save(output)
    print_result(new_guard.changes())
    logger.info("Wrote %s (id %s) in %.0f s", output, new_guard.id, time.monotonic() - start_time)
    write_comparison(get_comparison(new_guard), json, report, no_images, no_paths)


@add_options("unlabelled", "random_sample", "skip_bad", ScoringKeywords)
def run_calibrate(
    guard: common.GuardFile,
    data: common.Data,
    output: common.OutputGuard,
    json: common.ComparisonJson = None,
    report: common.ComparisonReport = None,
    no_images: common.NoImages = False,
    no_paths: common.NoPaths = False,
    model: common.UserModel = None,
    **keywords: Any,
) -> None:
    """Set the threshold on other in-distribution images, such as a new site's, without refitting."""
    from demur.cli import files
    from demur.data.sources import load_inputs
    from demur.data.tables import TableOptions
    from demur.guard import get_comparison

    start_time, source = time.monotonic(), load_inputs(data, build_options(TableOptions, keywords))
    _check_outputs(output, json, report, *files.list_guard_files(guard, model), source)
    new_guard = demur.load(guard, model).calibrate(data, **keywords)
    new_guard.save(output)
    report_new_guard(new_guard, output, start_time)
    print_result(f"\n{new_guard.changes()}")
    write_comparison(get_comparison(new_guard), json, report, no_images, no_paths)


def _check_outputs(output: str, json: str | None, report: str | None, *inputs: Any) -> None:
    """Check that the guard, its memory and the comparison's files are distinct, and that none is an input."""
    from demur.cli import files
    from demur.serialization.container import get_memory_path

    files.check_guard_output(output, *inputs)
    files.check_distinct_outputs({"--json": json, "--report": report}, *inputs)
    for option, path in (("--json", json), ("--report", report)):
        for guard_path in (output, str(get_memory_path(output))):
            files.check_distinct_outputs({"--output": guard_path, option: path})
