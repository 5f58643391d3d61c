"""`audit`: runs every check on a dataset, and presents the findings as a table and as an HTML report."""

import os
import shlex
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import pandas as pd
import torch

from demur.auditing.checks import CHECKS, AuditCheck, Finding, format_label
from demur.auditing.context import AuditContext
from demur.calibration.feature_store import FeatureStore
from demur.data.classes import Classes
from demur.data.cleaning import shuffle_by_content
from demur.data.decoding import DecodedImages
from demur.data.files import list_images
from demur.data.in_memory import is_dataset
from demur.data.output_tables import STRONG_FINDING_THRESHOLD
from demur.data.patients import count_patients
from demur.data.sources import DataSource, Inputs, drop_ood_items, is_table, load_inputs, load_labeled_data
from demur.data.tables import MissingLabelsError, TableOptions
from demur.errors import DemurError, format_list
from demur.fitting.options import FitOptions
from demur.fitting.precision import INT8_CHECK_IMAGE_COUNT, select_precision
from demur.io.records import SPLIT_ALIASES, Frame, normalize_name
from demur.models.classifier import ModelSpec
from demur.models.extractor import Extractor
from demur.models.registry import open_extractor
from demur.options import AuditKeywords, FilePath, check_keywords
from demur.reports.names import shorten_paths
from demur.reports.rendering import encode_thumbnail, render_page
from demur.utils import distributed
from demur.utils.console import format_text_table, logger
from demur.utils.outputs import check_output_path, encode_data_uri, write_text

_COLUMNS = ["path", "frame", "finding", "strength", "other", "suggestion", "other_frame", "label", "split", "reason"]
_DTYPES = {"frame": "int64", "strength": "float64", "other_frame": "Int64"}
MAX_CARDS_PER_CHECK = 60
_MAX_TEXT_LENGTH = 300


@dataclass(frozen=True)
class AuditResult:
    """The findings in descending order of strength, each with the check that produced it."""

    context: AuditContext
    findings: list[tuple[AuditCheck, Finding]]

    @property
    def skip_notes(self) -> list[str]:
        return [note for check in CHECKS if (note := check.describe_skipped(self.context))]

    def to_data_frame(self) -> pd.DataFrame:
        rows = []
        for check, finding in self.findings:
            row = self.describe_image(finding.image) | {"other": None, "finding": check.name, "reason": finding.reason}
            if finding.other is not None:
                other = self.describe_image(finding.other)
                row |= {"other": other["path"], "other_frame": other["frame"]}
            rows.append(row | {"strength": round(float(finding.strength), 6), "suggestion": finding.suggestion})
        has_tiles = any(record.tile_corner for record in self.context.images.records)
        corner_dtypes = {"x": "Int64", "y": "Int64"} if has_tiles else {}
        return pd.DataFrame(rows, columns=[*_COLUMNS, *corner_dtypes]).astype(_DTYPES | corner_dtypes)

    def describe_image(self, image: int | Frame) -> dict[str, Any]:
        """Return the columns `path`, `frame`, `label`, `split`, `x` and `y` of a decoded image or unreadable frame."""
        x, y = (image if isinstance(image, Frame) else self.context.images.records[image]).tile_corner or (None, None)
        if isinstance(image, Frame):
            path, frame, label, split = image.item.name, image.index, image.item.label, image.item.split
        else:
            record = self.context.images.records[image]
            path, frame, label, split = record.path, record.frame_index, record.label, record.split
        return {"path": path, "frame": frame, "label": format_label(label), "split": split, "x": x, "y": y}


@check_keywords
def audit(
    data: Inputs,
    *,
    report: FilePath | None = None,
    no_images: bool = False,
    no_paths: bool = False,
    backbone: str | None = None,
    weights: FilePath | None = None,
    seed: int | None = None,
    **keywords: Unpack[AuditKeywords],
) -> pd.DataFrame:
    """Find unreadable files, outliers, duplicates, label noise and leakage between splits. No image is modified.

    The result has a row for each finding, strongest first: `path`, `frame`, `finding`, `strength` in [0, 1], `other`
    (the related image's path), `suggestion` (a label), `other_frame`, the image's `label` and `split`, and a `reason`.

    Args:
        data: Anything that `fit` takes, with all its splits; or unlabeled images.
        report: A self-contained HTML file to write, which shows each finding beside its duplicate or suggested class.
        no_images: Omit images from the report.
        no_paths: Omit file names from the report.
        backbone: The timm name of the frozen feature extractor that images are compared with. Default: DINOv2-S.
        seed: The seed of the cross-validation folds that check the labels. Default: 0.
    """
    options = FitOptions.from_keywords({**keywords, "seed": seed})
    source = open_audit_source(data, options.table)
    report_path = None if report is None else check_output_path(report, [*source.input_paths, weights])
    with options.use_seed():
        extractor = open_extractor(options.build_model_request(backbone, weights, source, is_backbone=True))
        result = run_audit(extractor, source, options)
        html = _render_report(result, not no_images, not no_paths) if report_path else ""
    logger.info("Checked %d images.%s", len(result.context.images), format_list(result.skip_notes))
    if report_path and distributed.is_main_process():
        write_text(report_path, html)
    return result.to_data_frame()


def format_summary(findings: pd.DataFrame, output: str) -> str:
    """Return what `demur audit` prints about the `findings` that it wrote to `output`."""
    counts = Counter(findings["finding"])
    strong_findings = findings[findings["strength"] >= STRONG_FINDING_THRESHOLD]
    strong_counts = Counter(strong_findings["finding"])
    rows = [[check.name, str(counts[check.name]), str(strong_counts[check.name])] for check in CHECKS]
    summary = format_text_table([["Finding", "Rows", f"Strength {STRONG_FINDING_THRESHOLD} or more"], *rows], 1)
    if findings.empty:
        return summary
    summary += "\n\nNext, correct the data, and fit on it."
    if suggestion_count := strong_findings["suggestion"].notna().sum():
        summary += (
            f" To correct the labels of an existing guard, check the {suggestion_count} strong suggestions,\n"
            "delete the rows that are wrong or write the right class in a column `review`, and run:\n"
            f"  demur learn GUARD {shlex.quote(output)} --accept-suggestions -o NEW"
        )
    return summary


def open_audit_source(data: Inputs, table_options: TableOptions) -> DataSource:
    """Return the items of all splits of `data`, with labels if it has them."""
    if is_table(data):
        try:
            return drop_ood_items(load_labeled_data(data, table_options))
        except MissingLabelsError as error:
            logger.warning("Labels are not checked, since %s", error)
            return load_inputs(data, table_options)
    if not isinstance(data, str | os.PathLike):
        has_pairs = isinstance(data, list | tuple) and all(isinstance(entry, tuple | list | dict) for entry in data)
        return (load_labeled_data if has_pairs or is_dataset(data) else load_inputs)(data, table_options)
    path = Path(data)
    if path.is_dir():
        return _open_directory(path, table_options)
    return (load_labeled_data if path.suffix.lower() == ".npz" else load_inputs)(data, table_options)


def _open_directory(root: Path, table_options: TableOptions) -> DataSource:
    """Read class directories, unless all images are directly in `root` or in its train, val and test."""
    directories = {Path(file).parent for file in list_images(root).files} - {root}
    splits = {path: SPLIT_ALIASES.get(normalize_name(str(path.relative_to(root)))) for path in directories}
    if not all(splits.values()):
        return load_labeled_data(root, table_options)
    source = load_inputs(root, table_options)
    items = [replace(item, split=splits.get(Path(item.name).parent, item.split)) for item in source.items]
    return replace(source, items=items)


@torch.no_grad()
def run_audit(extractor: Extractor, source: DataSource, options: FitOptions) -> AuditResult:
    """Decode every image, extract its features in one forward pass, and run every check on them."""
    worker_count = options.runtime.get_worker_count()
    images = DecodedImages(extractor.preprocessing, worker_count, ignore_groups=options.table.ignore_groups)
    unreadable_frames = images.add_usable(source.items, require_labels=False, keep_retransmitted=True)
    if not len(images):
        errors = format_list(f"{frame.item.name}: {frame.error}" for frame in unreadable_frames)
        raise DemurError(f"no image can be read:{errors}")
    classes = Classes.from_labels(images.labels)
    labels = classes.encode(images.labels)
    runtime, order = options.runtime.with_default_precision("auto"), shuffle_by_content(images, labels, options.seed)
    sample = images.read_pixels(order[:INT8_CHECK_IMAGE_COUNT])
    extraction = select_precision(extractor, ["pooled_features"], sample, runtime, int8_by_default=runtime.is_cpu)
    feature_store = FeatureStore(extraction, images, order, labels, "Running the model")
    model_spec = ModelSpec.from_extractor(extractor, classes, has_cosine_classifier=True)
    context = AuditContext(feature_store, unreadable_frames, classes, model_spec)
    findings = [(check, finding) for check in CHECKS for finding in check.iter_findings(context)]
    return AuditResult(context, sorted(findings, key=lambda entry: -entry[1].strength))


def _render_report(result: AuditResult, show_images: bool, show_paths: bool) -> str:
    """Return the HTML report: each check's strongest findings, beside the images that they are compared with."""
    context, images = result.context, result.context.images
    names = shorten_paths(
        [*(record.path for record in images.records), *(f.item.name for f in context.unreadable_frames)]
    )

    def build_figure(image: int | Frame, role: str) -> dict[str, Any]:
        columns, image_uri = result.describe_image(image), ""
        if show_images and isinstance(image, int):
            image_uri = encode_data_uri(encode_thumbnail(images.preprocessing, images.read_pixels([image])[0]), "jpeg")
        name = names[columns["path"]] + (f" #{columns['frame']}" if columns["frame"] else "")
        name, label = name[-_MAX_TEXT_LENGTH:] if show_paths else "", (columns["label"] or "")[:_MAX_TEXT_LENGTH]
        return {"role": role, "image_uri": image_uri, "name": name, "label": label, "split": columns["split"]}

    def build_card(check: AuditCheck, row_number: int, finding: Finding) -> dict[str, Any]:
        comparisons = check.select_comparisons(finding, context) if show_images or show_paths else []
        figures = [build_figure(image, role) for image, role in [(finding.image, "This image"), *comparisons]]
        # A decoder's error message may quote the file's name or contents.
        reason = finding.reason if show_paths or isinstance(finding.image, int) else "it cannot be read"
        reason = reason[:_MAX_TEXT_LENGTH]
        return {"row_number": row_number, "strength": finding.strength, "reason": reason, "figures": figures}

    sections = []
    for check in CHECKS:
        findings = {number: finding for number, (owner, finding) in enumerate(result.findings, 1) if owner is check}
        first_by_series: dict[tuple[str, int], int] = {}  # so that one volume does not fill the section
        for number, finding in findings.items():
            key = ("series", context.series_ids[finding.image]) if isinstance(finding.image, int) else ("row", number)
            first_by_series.setdefault(key, number)
        row_numbers = list(first_by_series.values())[:MAX_CARDS_PER_CHECK]
        cards = [build_card(check, number, findings[number]) for number in row_numbers]
        strong_count = sum(finding.strength >= STRONG_FINDING_THRESHOLD for finding in findings.values())
        sections.append((check, len(findings), strong_count, cards))
    return render_page(
        "audit.html",
        sections=sections,
        image_count=len(images),
        patient_count=count_patients(context.patient_ids),
        class_count=len(context.classes),
        skip_notes=result.skip_notes,
        suggestion_count=sum(
            f.suggestion is not None and f.strength >= STRONG_FINDING_THRESHOLD for _, f in result.findings
        ),
    )
