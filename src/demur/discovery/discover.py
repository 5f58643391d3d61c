"""`discover`: the novel images of a batch, with a bound on the false discovery rate."""

from contextlib import closing
from typing import Unpack

import pandas as pd
import torch

from demur.data.sources import DataSource, Inputs, LabeledData, load_inputs, load_labeled_data
from demur.discovery.report import ThumbnailStore, format_summary, load_class_examples, render_discovery_report
from demur.discovery.search import DiscoveryResult, search_batch
from demur.errors import DemurError, format_option
from demur.guard import Guard, get_predictor, get_replay_dataset
from demur.incremental.replay import check_memory
from demur.inference.columns import OutputColumns
from demur.models.runtime import use_ieee_float32
from demur.options import FilePath, Names, ScoringKeywords, check_keywords
from demur.utils import distributed
from demur.utils.outputs import check_output_path, write_text


@check_keywords
def discover(
    guard: Guard,
    inputs: Inputs,
    *,
    false_discovery: float = 0.1,
    report: FilePath | None = None,
    known: LabeledData | None = None,
    no_images: bool = False,
    no_paths: bool = False,
    keep: Names = None,
    split: str | None = None,
    **keywords: Unpack[ScoringKeywords],
) -> pd.DataFrame:
    """Score a batch jointly, select its novel images, and cluster those by similarity.

    The result has a row for each image, in input order: `path`, `frame`, `score`, `p_value`, `found` and `group`; then
    `label`, `decision` and `reason` as `Guard.score` gives them. `attrs["summary"]` is what the command prints.

    Args:
        guard: A guard with its memory.
        inputs: As for `Guard.score`.
        false_discovery: The bound on the expected fraction of discoveries that are in-distribution images.
        report: A self-contained HTML file to write, which shows each group beside the nearest known class.
        known: Labeled images that the report shows for the known classes. Default: typical images of the batch.
        no_images: Omit images from the report.
        no_paths: Omit file names from the report.
    """
    if not 0 < false_discovery < 1:
        option = format_option("false_discovery")
        raise DemurError(f"{option} is {false_discovery}; expected a fraction between 0 and 1, such as 0.1 for 10%")
    check_memory(guard.memory, "discover")
    predictor = get_predictor(guard)
    classes, preprocessing = guard.state.classifier.classes, guard.state.classifier.extractor.preprocessing
    source, examples = load_inputs(inputs, predictor.build_table_options(keywords)).select_split(split), DataSource([])
    if known is not None:
        examples = load_labeled_data(known, predictor.build_table_options({}), classes.dataset_class_names)
    report_path = None if report is None else check_output_path(report, [*source.input_paths, *examples.input_paths])
    job = predictor.create_job(source, keywords, keep=keep, with_features=True)
    show_images = report is not None and not no_images and preprocessing.form != "vector"
    class_examples = load_class_examples(examples.items, classes, preprocessing) if show_images else {}
    device = predictor.build_runtime(keywords).get_device()
    with closing(ThumbnailStore(preprocessing)) as store, torch.inference_mode(False), use_ieee_float32(device):
        on_frame, thumbnails = (store.add, store) if show_images else (None, None)
        result = search_batch(job, get_replay_dataset(guard), source, false_discovery, on_frame)
        if report_path and distributed.is_main_process():
            write_text(report_path, render_discovery_report(result, guard.id, thumbnails, class_examples, not no_paths))
    table = _build_table(result, job.columns)
    table.attrs["summary"] = format_summary(result)
    return table


def _build_table(result: DiscoveryResult, columns: OutputColumns) -> pd.DataFrame:
    groups = pd.Series(result.group_ids, dtype="Int64").where(result.is_found)
    joint = pd.DataFrame(
        {"score": result.scores, "p_value": result.p_values, "found": result.is_found, "group": groups}
    )
    single = columns.to_data_frame(result.decisions)
    trailing = single[["label", "decision", "reason", *(["x", "y"] if columns.with_corners else []), *columns.kept]]
    trailing = trailing.rename(columns={name: f"kept_{name}" for name in joint.columns})
    return pd.concat([single[["path", "frame"]], joint, trailing], axis=1)
