"""The command `compare`, and the files that it shares with the commands that end with a comparison."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import demur
from demur.cli import common
from demur.cli.common import add_options, exit_with_status, parse_named_inputs, print_result
from demur.options import ScoringKeywords
from demur.utils.console import logger

if TYPE_CHECKING:
    from demur.comparison.result import Comparison


@add_options("per", "split", ScoringKeywords)
def run_compare(
    old: Annotated[str, Argument(metavar="OLD", help="The guard in use, or FILE.onnx by export.")],
    new: Annotated[str, Argument(metavar="NEW", help="The guard or exported file that would replace it.")],
    data: Annotated[
        str | None, Argument(metavar="[DATA]", help="Images, with or without labels. Default: the guards' memories.")
    ] = None,
    unknown: common.UnknownSets = None,
    json: common.OutputJson = None,
    report: common.Report = None,
    no_images: common.NoImages = False,
    no_paths: common.NoPaths = False,
    model: common.UserModel = None,
    new_model: Annotated[
        str | None, Option(metavar="FILE.py:FUNCTION", help="The architecture of NEW, if it differs from --model.")
    ] = None,
    **keywords: Any,
) -> None:
    """Count the decisions and labels that differ between two guards on the same images."""
    from demur.cli import files
    from demur.comparison.images import load_compared_data
    from demur.data.sources import load_ood_inputs
    from demur.data.tables import TableOptions
    from demur.guard import get_predictor, load_compared_guard

    ood_sets = {
        name: load_ood_inputs(paths, TableOptions()) for name, paths in parse_named_inputs(unknown or []).items()
    }
    guards = load_compared_guard(old, model, data is None), load_compared_guard(new, new_model or model, data is None)
    table_options, classes = files.pop_table_options(keywords), get_predictor(guards[1]).config.classes
    source = None if data is None else load_compared_data(data, table_options, classes)
    guard_files = *files.list_guard_files(old, model), *files.list_guard_files(new, new_model)
    files.check_distinct_outputs({"--json": json, "--report": report}, *guard_files, source, *ood_sets.values())
    comparison = demur.compare(*guards, source, ood_sets, **keywords)
    print_result(str(comparison))
    write_comparison(comparison, json, report, no_images, no_paths)
    exit_with_status(comparison["overall"]["old_errors"] + comparison["overall"]["new_errors"])


def write_comparison(
    comparison: "Comparison", json: str | None, report: str | None, no_images: bool, no_paths: bool
) -> None:
    """Write the files that `--json` and `--report` name."""
    if json:
        comparison.save_json(json, paths=not no_paths)
    if report:
        comparison.save_report(report, images=not no_images, paths=not no_paths)
        logger.info("Wrote %s", report)
