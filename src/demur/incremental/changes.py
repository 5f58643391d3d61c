"""A guard's last update, as entries in its history and as text. The history's keys are stored."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from demur.calibration.summary import METRIC_TITLES
from demur.comparison.report import format_comparison
from demur.errors import format_command
from demur.incremental.reviews import ReviewAssignment
from demur.serialization.guard_state import GuardState
from demur.serialization.memory import Memory
from demur.utils.console import format_percent, format_text_table

_USE_DESCRIPTIONS = {"known class": "a known class", "new class": "a new class", "deferred": "examples to defer"}


def build_history(old_state: GuardState, memory: Memory, assignment: ReviewAssignment) -> dict[str, Any]:
    """Return the history of the guard that `learn` makes, with the number and the use of the reviews of each label."""
    classes, names = assignment.classes, assignment.label_names
    is_fitted, is_exemplar = assignment.is_fitted, assignment.is_exemplar

    def summarize_label(name: str, use: str, mask: np.ndarray) -> dict[str, Any]:
        return {"label": name, "use": use, "images": int(np.sum(mask & (names == name)))}

    def get_use(name: str) -> str:
        return (
            "known class" if old_state.classifier.classes.contains_label(name) or classes.multi_label else "new class"
        )

    last_round = {
        "from": old_state.id,
        "reviews": [summarize_label(name, get_use(name), is_fitted) for name in sorted(set(names[is_fitted]))]
        + [summarize_label(name, "deferred", is_exemplar) for name in sorted(set(names[is_exemplar]))],
        "left_out": int(np.sum(~is_fitted & ~is_exemplar)),
    }
    rounds = old_state.history.get("learned", {}).get("rounds", 0) + 1
    totals = {"rounds": rounds, "reviewed": memory.reviewed.size, "examples": memory.exemplars.size}
    history = {**old_state.history, "learned": totals | {"last": last_round}}
    if history.get("images_by_class"):
        counts = memory.moments.counts.numpy() + np.bincount(memory.reviewed.fitted_labels, minlength=len(classes))
        history["images_by_class"] = dict(zip(classes.names, counts.round().astype(int).tolist(), strict=True))
    return history


def record_update(state: GuardState, command: str, comparison: Mapping[str, Any]) -> GuardState:
    """Return `state` with its parent's id and `comparison` in the history, but no date, so that files reproduce."""
    metrics = {key: value for key, value in comparison.items() if key != "date"}
    entries = {"parent": comparison["old"]["id"], "updated_by": command, "comparison": metrics}
    return replace(state, history={**state.history, **entries}, stored_id=state.id)


def format_changes(history: Mapping[str, Any]) -> str:
    """Return what the last `learn` or `calibrate` printed about its changes, or "" if the history has neither."""
    if history.get("updated_by") == "calibrate":
        return format_comparison(history["comparison"])
    if "learned" not in history:
        return ""
    totals, last_round = history["learned"], history["learned"]["last"]
    header = ["Reviewed as", "Used as", "Images"]
    review_rows = [
        [
            row["label"] or "(unknown)",
            _USE_DESCRIPTIONS[row["use"]],
            *map(str, [row["images"], *row.get("as_wished", ())]),
        ]
        for row in last_round["reviews"]
    ]
    if "comparison" in history:
        comparison = format_comparison(history["comparison"])
    else:  # guard format 2 stored how many reviews each guard agreed with, and three rates
        header += ["Agreed before", "Now"]
        rates = last_round["known"].items()
        id_rows = [[f"{METRIC_TITLES[name]} (%)", *map(format_percent, values)] for name, values in rates]
        comparison = format_text_table([["Calibration images", "Before", "Now"], *id_rows])
    lines = [
        format_text_table([header, *review_rows], 2),
        f"No review sets the threshold. After round {totals['rounds']}, the guard has {totals['reviewed']} reviewed "
        f"images to fit on and {totals['examples']} examples to defer.",
    ]
    if new_classes := [row["label"] for row in last_round["reviews"] if row["use"] == "new class"]:
        lines.append(
            f"The false-alarm rate and any bound on errors do not yet cover {', '.join(new_classes)}: "
            f"run {format_command('calibrate')} on a random sample that includes it."
        )
    return "\n".join([*lines, "", comparison])
