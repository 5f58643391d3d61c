"""A guard's settings as a table, for `demur info` and the report. It reads the stored keys of the guard's JSON."""

from typing import Any

from demur.calibration.agreement import format_agreement
from demur.calibration.summary import ERROR_BOUND_SCOPE
from demur.data.classes import Classes
from demur.decision.labeling import Labeler, parse_finding_thresholds
from demur.decision.records import PRIMARY_DETECTOR
from demur.io.preprocessing import Preprocessing
from demur.models.registry import get_source
from demur.serialization.schema import decode_preprocessing
from demur.utils.console import TextTable, format_rate

_LEARNED_FROM = "{reviewed} reviewed images and {examples} examples to defer; rounds: {rounds}"


def build_settings_table(metadata: dict[str, Any]) -> TextTable:
    """Return a header row, then one (setting, value) row per setting."""
    history, counts, max_error = metadata["history"], metadata["calibration"], metadata.get("max_error", 1)
    provenance = f"demur {history['command']}, version {history['demur']}, seed {history['seed']}"
    if "recipe" in history:
        provenance += f", recipe {history['recipe']}"
    if "epochs" in history:
        provenance += f", epoch {history['best_epoch']} of {history['epochs']}"
    detectors = [name + " (decides)" * (index == PRIMARY_DETECTOR) for index, name in enumerate(metadata["detectors"])]
    fitted_on = f"{history['images']['fit']} images, " + (
        f"cross-fitted in {history['folds']} folds" if history.get("folds") else f"tuned on {history['images']['tune']}"
    )
    if any(history.get("left_out", {}).values()):
        fitted_on += "; left out: {copies} duplicates, {junk} invalid images".format(**history["left_out"])
    return [
        ["Setting", "Value"],
        ["Id", metadata["id"]],
        *([["Parent", parent]] if (parent := _format_parent(history)) else []),
        ["Classes", ", ".join(metadata["classes"]) + (" (multi-label)" if metadata["multi_label"] else "")],
        *([["Finding thresholds", _format_finding_thresholds(metadata)]] if metadata["multi_label"] else []),
        *get_source(metadata["extractor"]).format_summary(metadata),
        ["Made by", provenance],
        ["Detectors", ", ".join(detectors)],
        [
            "False-alarm rate",
            f"{format_rate(metadata['false_alarm'])} (lowest possible: 1/{counts['independent'] + 1})",
        ],
        *([["Per class", "each true class keeps that rate"]] if metadata.get("per_class") else []),
        *([["Max error", f"{format_rate(max_error)} of those accepted, {ERROR_BOUND_SCOPE}"]] if max_error < 1 else []),
        ["Fitted on", fitted_on],
        *([["Learned from", _LEARNED_FROM.format(**history["learned"])]] if "learned" in history else []),
        [
            "Recalibrated on" if history.get("recalibrated") else "Calibrated on",
            "{image} images in {file} files, {series} series, {patient} patients or distinct images".format(**counts),
        ],
        ["Precision", f"{metadata['precision']} (calibrated for {', '.join(counts['arithmetic'])})"],
        *([["Int8", format_agreement(history["int8_agreement"])]] if "int8_agreement" in history else []),
        *_build_input_rows(decode_preprocessing(metadata["preprocessing"])),
        ["File format", str(metadata["format"])],
    ]


def _format_parent(history: dict[str, Any]) -> str:
    """Return the id of the guard that this one was made from, or "" if it has none or its file does not record it."""
    if "parent" in history:
        return f"{history['parent']}, changed by demur {history['updated_by']}"
    # Format 2 recorded only the parent in `learn`, and not whether `calibrate` came after it.
    if "learned" in history and not history.get("recalibrated"):
        return f"{history['learned']['last']['from']}, changed by demur learn"
    return ""


def _format_finding_thresholds(metadata: dict[str, Any]) -> str:
    classes = Classes(tuple(metadata["classes"]), multi_label=True)
    labeler = Labeler(classes, parse_finding_thresholds(metadata.get("finding_thresholds", ())))
    return ", ".join(f"{name} {threshold:g}" for name, threshold in labeler.thresholds.items())


def _build_input_rows(preprocessing: Preprocessing) -> TextTable:
    if not preprocessing.is_image:
        unit = "numbers" if preprocessing.form == "vector" else "channels"
        return [["Input", f"{preprocessing.form}s of {preprocessing.channels} {unit}, as given"]]
    resize, crop_from, window = preprocessing.resize, preprocessing.crop_from, preprocessing.window
    if isinstance(crop_from, tuple):
        resize += " from {}×{}".format(*crop_from)
    elif crop_from is not None:
        resize += f" from {crop_from}" if crop_from else " without scaling"
    channels = f"{preprocessing.channels} {'grey ' if preprocessing.grayscale else ''}channels"
    mean, std = (",".join(f"{value:.4g}" for value in values) for values in (preprocessing.mean, preprocessing.std))
    return [
        ["Input", "{}×{}, ".format(*preprocessing.size) + f"{channels}, {resize}, {preprocessing.interpolation}"],
        *([["Files", f"refused: {preprocessing.mismatch_reason}"]] if preprocessing.mismatch_reason else []),
        ["Normalisation", "float tensors only" if preprocessing.tensors_only else f"mean {mean}; std {std}"],
        ["Window", "centre {:g}, width {:g}".format(*window) if window else "each file's own"],
        ["Slide tiles", f"{preprocessing.mpp:g} microns per pixel"],
    ]
