"""The commands `evaluate`, `drift` and `benchmark`."""

from typing import Annotated, Any

from typer import Argument, Option

import demur
from demur.cli import common
from demur.cli.common import add_options, exit_with_status, print_result
from demur.options import RuntimeKeywords, ScoringKeywords
from demur.utils import distributed
from demur.utils.console import format_percent, format_text_table, logger
from demur.utils.outputs import write_json


@add_options("per", ScoringKeywords)
def run_evaluate(
    guard: common.GuardFile,
    data: common.Data,
    unknown: common.UnknownSets = None,
    json: common.OutputJson = None,
    report: common.Report = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN,...", help="Break false alarms down by these. Default: site, sex, device.")
    ] = None,
    split: Annotated[str, Option(metavar="NAME", help="The split to use, if DATA has splits.")] = "test",
    no_images: common.NoImages = False,
    no_paths: common.NoPaths = False,
    model: common.UserModel = None,
    **keywords: Any,
) -> None:
    """Measure accuracy, false alarms and out-of-distribution detection on labelled test images."""
    from demur.cli import files
    from demur.data.sources import load_labeled_data, load_ood_inputs
    from demur.data.tables import TableOptions

    ood_paths = common.parse_named_inputs(unknown or [])
    ood_sets = {name: load_ood_inputs(paths, TableOptions()) for name, paths in ood_paths.items()}
    loaded_guard = demur.load(guard, model, memory=False)
    class_names = loaded_guard.state.classifier.classes.dataset_class_names
    source = load_labeled_data(data, files.pop_table_options(keywords), class_names)
    outputs = {"--json": json, "--report": report}
    files.check_distinct_outputs(outputs, *files.list_guard_files(guard, model), source, *ood_sets.values())
    result = demur.evaluate(loaded_guard, source, ood_sets, by=by, split=split, **keywords)
    print_result(str(result))
    if json:
        result.save_json(json)
    if report:
        result.save_report(report, images=not no_images, paths=not no_paths)
        logger.info("Wrote %s", report)
    exit_with_status(result["errors"])


@add_options("per", "split", ScoringKeywords, exclude=["label_column"])
def run_drift(
    guard: common.GuardFile,
    inputs: common.Inputs,
    level: Annotated[float, Option(metavar="P", help="The significance level of the test.")] = 0.05,
    json: common.OutputJson = None,
    model: common.UserModel = None,
    **keywords: Any,
) -> None:
    """Test a batch for distribution shift from the calibration images."""
    from demur.cli import files
    from demur.data.sources import load_inputs

    source = load_inputs(inputs, files.pop_table_options(keywords))
    files.check_output(json, *files.list_guard_files(guard, model), source)
    result = demur.drift(demur.load(guard, model, memory=False), source, level=level, **keywords)
    worst_rows = [[row["path"], row["decision"], f"{row['score']:.3g}"] for row in result["worst"]]
    outcome = {True: "DRIFT", False: "No drift found", None: f"CANNOT TELL ({result['reason']})"}[result["drifted"]]
    print_result(
        f"{outcome}: p = {result['p_value']:.3g} at level {result['level']:g}, from {result['images']} images of "
        f"{result['patients']} patients.\nAn estimated {format_percent(result['unfamiliar_share'])}% are "
        f"out-of-distribution, {format_percent(result['deferred_share'])}% are deferred, and {len(result['errors'])} "
        "could not be scored.\n\n" + format_text_table([["Highest scores", "Decision", "Score"], *worst_rows], 2)
    )
    if json and distributed.is_main_process():
        write_json(json, result)
    exit_with_status(len(result["errors"]))


@add_options(RuntimeKeywords)
def run_benchmark(
    protocol: Annotated[
        str, Argument(metavar="PROTOCOL", help="A TOML file, or medmnist, isic2019, nct, camelyon17 or skin-gram.")
    ],
    data: Annotated[str | None, Option(metavar="DIR", help="The data sets. Default: $DEMUR_DATA, else data.")] = None,
    output: Annotated[str | None, Option("-o", "--output", metavar="DIR", help="Default: results/PROTOCOL.")] = None,
    only: Annotated[str | None, Option(metavar="A,B", help="Only these tasks, backbones, recipes or seeds.")] = None,
    epochs: Annotated[int | None, Option(metavar="N", min=1, help="Override the protocol's epochs.")] = None,
    offline: Annotated[bool, Option("--offline", help="Download no data set.")] = False,
    **keywords: Any,
) -> None:
    """Compare recipes and detectors as a protocol describes. Run it again to resume."""
    result = demur.benchmark(
        protocol, data=data, output=output, only=only, epochs=epochs, download=not offline, **keywords
    )
    if result:
        print_result("\n\n".join(f"{title}\n{format_text_table(rows, 3)}" for title, rows in result["tables"]))
        logger.info("Wrote results.json, results.md and report.html in %s", result["folder"])
