"""The commands `audit`, `discover` and `preview`, which inspect a set of images."""

from typing import Annotated, Any

from typer import Option

import demur
from demur.cli import common
from demur.cli.common import add_options, exit_with_status, print_result
from demur.options import AuditKeywords, ImageKeywords, InferenceKeywords, build_options
from demur.utils import distributed
from demur.utils.console import logger
from demur.utils.outputs import write_dataframe


@add_options("backbone", "weights", "seed", AuditKeywords, exclude=["embeddings"])
def run_audit(
    data: common.Data,
    output: Annotated[str, Option("-o", "--output", metavar="FILE.csv", help="The findings to write, worst first.")],
    report: common.Report = None,
    no_images: common.NoImages = False,
    no_paths: common.NoPaths = False,
    **keywords: Any,
) -> None:
    """Find unreadable files, invalid images, duplicates, likely wrong labels and leaks between splits."""
    from demur.auditing.audit import format_summary, open_audit_source
    from demur.cli import files

    source = open_audit_source(data, files.pop_table_options(keywords))
    files.check_distinct_outputs({"--output": output, "--report": report}, source, keywords.get("weights"))
    table = demur.audit(source, report=report, no_images=no_images, no_paths=no_paths, **keywords)
    if distributed.is_main_process():
        write_dataframe(output, table)
    print_result(format_summary(table, output))
    logger.info("Wrote %s", " and ".join(filter(None, (output, report))))


@add_options("keep", "split", InferenceKeywords, exclude=["label_column"])
def run_discover(
    guard: common.GuardFile,
    inputs: common.Inputs,
    output: Annotated[str, Option("-o", "--output", metavar="FILE.csv", help="The table to write, a row per image.")],
    false_discovery: Annotated[float, Option(metavar="RATE", help="The false discovery rate to control.")] = 0.1,
    report: common.Report = None,
    known: Annotated[
        str | None, Option(metavar="DATA", help="Labelled images for the report. Default: typical ones of the batch.")
    ] = None,
    no_images: common.NoImages = False,
    no_paths: common.NoPaths = False,
    model: common.UserModel = None,
    **keywords: Any,
) -> None:
    """Score a batch jointly: find the novel images, and cluster similar ones."""
    from demur.cli import files
    from demur.data.sources import load_inputs, load_labeled_data
    from demur.data.tables import TableOptions

    source = load_inputs(inputs, files.pop_table_options(keywords))
    id_source = None if known is None else load_labeled_data(known, TableOptions())
    outputs = {"--output": output, "--report": report}
    files.check_distinct_outputs(outputs, *files.list_guard_files(guard, model), source, id_source)
    keywords |= {"report": report, "known": id_source, "no_images": no_images, "no_paths": no_paths}
    table = demur.discover(demur.load(guard, model), source, false_discovery=false_discovery, **keywords)
    if distributed.is_main_process():
        write_dataframe(output, table.assign(found=table["found"].map({True: "true", False: "false"})))
    print_result(table.attrs["summary"])
    error_count = int((table["decision"] == "error").sum())
    written = " and ".join(filter(None, (output, report)))
    logger.info("Wrote %s%s", written, f"; {error_count} errors" if error_count else "")
    exit_with_status(error_count)


@add_options("outliers", ImageKeywords, "images", "image_column")
def run_preview(
    inputs: common.Inputs,
    output: Annotated[str, Option("-o", "--output", metavar="FILE.png", help="The image to write.")],
    recipes: Annotated[bool, Option("--recipes", help="Show each recipe's inliers and outliers.")] = False,
    **keywords: Any,
) -> None:
    """Show your images after preprocessing, or as each recipe transforms them."""
    from demur.cli import files
    from demur.data.image_options import ImageOptions
    from demur.data.sources import load_inputs
    from demur.data.tables import TableOptions
    from demur.preview import write_input_preview, write_recipe_preview

    preprocessing = build_options(ImageOptions, keywords).build_preprocessing({})
    source = load_inputs(inputs, files.pop_table_options(keywords))
    outliers = load_inputs(keywords["outliers"], TableOptions()) if keywords.get("outliers") else None
    files.check_output(output, source, outliers)
    if recipes:
        write_recipe_preview(source, outliers, preprocessing, output)
    else:
        write_input_preview(source, preprocessing, output)
    logger.info("Wrote %s", output)
