"""The commands `score` and `explain`."""

import time
from collections import Counter
from typing import Annotated, Any, cast

from typer import Option

import demur
from demur.cli.common import GuardFile, GuardOrExport, Inputs, OutputCsv, UserModel, add_options, exit_with_status
from demur.options import PolicyKeywords, RuntimeKeywords, ScoringKeywords
from demur.utils.console import logger

_SHARED_OPTIONS = ("split", "images", "image_column", PolicyKeywords, RuntimeKeywords)


@add_options("per", "keep", "resume", "probabilities", "candidates", "embeddings", *_SHARED_OPTIONS)
def run_score(
    guard: GuardOrExport, inputs: Inputs, output: OutputCsv = None, model: UserModel = None, **keywords: Any
) -> None:
    """Accept or defer images. Exit status 1 means that some rows are errors."""
    from demur.cli import files
    from demur.data.sources import load_inputs
    from demur.inference.journal import write_decisions
    from demur.inference.predictor import load_predictor

    source = load_inputs(inputs, files.pop_table_options(keywords)).select_split(keywords.pop("split", None))
    output_path = files.check_output(output, *files.list_guard_files(guard, model), source)
    resume = keywords.pop("resume", False)
    row_options = {
        name: keywords.pop(name) for name in keywords.keys() & {"per", "keep", "probabilities", "candidates"}
    }
    job = load_predictor(guard, model).create_job(source, cast(ScoringKeywords, keywords), **row_options)
    start_time, counts = time.monotonic(), Counter[str]()
    write_decisions(job, source, output_path, resume, lambda decision: counts.update([decision.outcome]))
    logger.info(
        f"{counts['accept']} accepted, {counts['defer']} deferred, {counts['error']} errors in "
        f"{time.monotonic() - start_time:.1f} s, by the guard {job.guard_id}"
        + (f"; {source.skipped_count} other files skipped" if source.skipped_count else "")
        + (f"; wrote {output}" if output else "")
    )
    exit_with_status(counts["error"])


@add_options(*_SHARED_OPTIONS)
def run_explain(
    guard: GuardFile,
    inputs: Inputs,
    output: Annotated[str, Option("-o", "--output", metavar="DIR", help="The directory for the PNG files.")],
    model: UserModel = None,
    **keywords: Any,
) -> None:
    """Draw a saliency map of where each image differs from the training data."""
    table = demur.explain(demur.load(guard, model, memory=False), inputs, output, **keywords)
    errors = table[table["decision"] == "error"]
    for path, reason in zip(errors["path"], errors["reason"], strict=True):
        logger.warning("%s: %s", path, reason)
    logger.info("Wrote %d saliency maps to %s", len(table) - len(errors), output)
    exit_with_status(len(errors))
