"""The commands `export` and `info`."""

from json import dumps
from typing import Annotated

from typer import Option

import demur
from demur.cli import common
from demur.cli.common import GuardFile, UserModel, print_result
from demur.cli.compare import write_comparison
from demur.utils.console import format_text_table, logger


def run_export(
    guard: GuardFile,
    output: Annotated[str, Option("-o", "--output", metavar="FILE.onnx", help="The file to write.")],
    check_on: Annotated[
        str | None, Option(metavar="INPUT", help="Compare the file with the guard on these. Default: its memory.")
    ] = None,
    decision: Annotated[bool, Option("--decision", help="Add a fourth output, defer.")] = False,
    precision: Annotated[
        str | None, Option(metavar="fp32|int8", help="Default: the one in which the guard decides on a CPU.")
    ] = None,
    json: common.ComparisonJson = None,
    report: common.ComparisonReport = None,
    no_images: common.NoImages = False,
    no_paths: common.NoPaths = False,
    model: UserModel = None,
) -> None:
    """Write the guard as one ONNX file, if a comparison shows that it decides as the guard does."""
    from demur.cli import files
    from demur.comparison.images import load_compared_data
    from demur.data.tables import TableOptions
    from demur.guard import get_predictor

    loaded = demur.load(guard, model, memory=not check_on)
    source = load_compared_data(check_on, TableOptions(), get_predictor(loaded).config.classes) if check_on else None
    outputs = {"--output": output, "--json": json, "--report": report}
    files.check_distinct_outputs(outputs, *files.list_guard_files(guard, model), source)
    result = demur.export(loaded, output, source, decision=decision, precision=precision)
    print_result(str(result.comparison))
    write_comparison(result.comparison, json, report, no_images, no_paths)
    logger.info(
        "Wrote %s in %s; its p-values were within %.2g of the guard's", output, result.precision, result["p_value"]
    )


def run_info(guard: GuardFile, json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """Show a guard's settings."""
    from demur.reports.settings import build_settings_table
    from demur.serialization.migrations import read_guard_file

    metadata = read_guard_file(guard).metadata
    print_result(dumps(metadata, indent=2) if json else format_text_table(build_settings_table(metadata)[1:], 2))
