"""A comparison's metrics as terminal text and as a self-contained HTML report, which share their tables."""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from demur.comparison.records import ComparedSet, DecisionPair
from demur.data.classes import NO_FINDING
from demur.io.preprocessing import Preprocessing
from demur.io.reader import read_frames
from demur.reports import rendering
from demur.reports.names import shorten_paths
from demur.utils.console import TextTable, format_percent, format_rate, format_text_table
from demur.utils.outputs import encode_data_uri

_PAIRS_PER_GALLERY, _MAX_PRINTED_TRANSITIONS = 12, 10
_LINE_WIDTH = 120
_OUT_OF_FOLD_TITLE = "Out-of-fold estimate"

type _Metrics = Mapping[str, Any]


class _Gallery(NamedTuple):
    title: str
    total_count: int
    pairs: list[DecisionPair]


def format_comparison(metrics: _Metrics) -> str:
    """Return the text that `demur compare` prints."""
    header = ["Set", "Images", "To accept", "To defer", "Decisions changed", "Labels changed"]
    header += ["Deferred: old", "new", "Accuracy: old", "new"]
    rows = [
        [title, str(group["images"]), *(str(group[key]["count"]) for key in ("newly_accepted", "newly_deferred"))]
        + [_format_count(group[key]) for key in ("changed_decisions", "changed_labels")]
        + [
            format_percent(group[f"{side}_{key}"]["rate"])
            for key in ("deferred", "accuracy")
            for side in ("old", "new")
        ]
        for title, group in _iter_groups(metrics)
    ]
    lost_deferrals, label_changes = _build_lost_deferral_table(metrics), _build_label_change_table(metrics)
    paragraphs = [
        f"{_format_headline(metrics)}\nRates are in percent, with 95% intervals that count patients.",
        format_text_table([header, *rows]) if rows else "",
        format_text_table(lost_deferrals) if len(lost_deferrals) > 1 else "",
        format_text_table(label_changes[: 1 + _MAX_PRINTED_TRANSITIONS], 2) if len(label_changes) > 1 else "",
        "\n".join(textwrap.fill(note, _LINE_WIDTH, subsequent_indent="  ") for note in _list_notes(metrics)),
    ]
    return "\n\n".join(filter(None, paragraphs))


def render_comparison_report(
    metrics: _Metrics,
    changed_sets: Sequence[ComparedSet],
    preprocessing: Preprocessing,
    show_images: bool,
    show_paths: bool,
    title: str,
) -> str:
    """Return the report as HTML, with the changed images embedded as data URIs."""
    show_images = show_images and preprocessing.form != "vector"
    names_by_path = shorten_paths(
        pair.item.name for compared in changed_sets for pair in compared.pairs if pair.item.name
    )

    def build_table(titles: Mapping[str, str], format_cell: Callable[[_Metrics], str]) -> TextTable:
        rows = [
            [name.replace("  ", "\N{EM SPACE}", name.startswith("  ")), str(group["images"])]
            + [format_cell(group[key]) for key in titles]
            for name, group in _iter_groups(metrics)
        ]
        return [["Set", "Images", *titles.values()], *rows]

    def format_name(pair: DecisionPair) -> str:
        return names_by_path[pair.item.name] + (f" #{pair.frame_index}" if pair.frame_index else "")

    def build_rate_table(key: str, text: str) -> TextTable:
        titles = {f"{side}_{key}": f"{text}: {side}" for side in ("old", "new")}
        return build_table(titles, lambda rate: format_rate(rate["rate"], rate["interval"]))

    decision_titles = {"changed_decisions": "Decisions changed", "newly_accepted": "Deferred, now accepted"}
    label_titles = {"changed_labels": "Labels changed", "newly_correct": "Wrong, now right"}
    has_labels = any(metrics["overall"][f"{side}_accuracy"]["of"] for side in ("old", "new")) or metrics["out_of_fold"]
    label_rates = {"accuracy": "Accuracy", "error_when_accepted": "Wrong among accepted"} if has_labels else {}
    return rendering.render_page(
        "comparison.html",
        title=title,
        metrics=metrics,
        headline=_format_headline(metrics),
        data_name=metrics.get("data") if show_paths else None,
        notes=_list_notes(metrics),
        decision_table=build_table(decision_titles | {"newly_deferred": "Accepted, now deferred"}, _format_fraction),
        label_table=build_table(label_titles | {"newly_wrong": "Right, now wrong"}, _format_fraction),
        rate_tables=[build_rate_table(*entry) for entry in ({"deferred": "Deferred"} | label_rates).items()],
        label_change_table=_build_label_change_table(metrics),
        guard_table=_build_guard_table(metrics),
        galleries=list(_iter_galleries(changed_sets)) if show_images or show_paths else [],
        encode_image=lambda pair: _encode_pair_image(pair, preprocessing) if show_images else None,
        format_name=format_name if show_paths else lambda _: "",
        format_label=_format_label,
    )


def _format_headline(metrics: _Metrics) -> str:
    old, new = (f"{metrics[side]['type']} {metrics[side]['id']}" for side in ("old", "new"))
    units = {"image": "images", "file": "files", "series": "series"}[metrics["per"]]
    origin = "" if metrics["source"] == "data" else f" ({metrics['source']})"
    return (
        f"From {old} to {new}: {metrics['changed_decisions']} decisions and {metrics['changed_labels']} labels change, "
        f"of {metrics['images']} {units}{origin}."
    )


def _format_count(rate: _Metrics) -> str:
    return f"{rate['count']} = {format_percent(rate['rate'], rate['interval'])}" if rate["of"] else "–"


def _format_fraction(rate: _Metrics) -> str:
    return f"{rate['count']} of {rate['of']} = {format_rate(rate['rate'], rate['interval'])}" if rate["of"] else "–"


def _format_label(label: str | None) -> str:
    return "(error)" if label is None else label or NO_FINDING


def _iter_sets(metrics: _Metrics) -> Iterator[tuple[str, _Metrics]]:
    for name, set_metrics in metrics["sets"].items():
        yield name + " *" * set_metrics["in_sample"], set_metrics
    if metrics["out_of_fold"]:
        yield _OUT_OF_FOLD_TITLE, metrics["out_of_fold"]


def _iter_groups(metrics: _Metrics) -> Iterator[tuple[str, _Metrics]]:
    """Yield the title and the metrics of each table row: all images, and then each set followed by its classes."""
    if len(metrics["sets"]) > 1:
        yield "All", metrics["overall"]
    for title, set_metrics in _iter_sets(metrics):
        yield title, set_metrics
        prefix = "  called " if set_metrics["classes_by"] == "old_label" else "  "
        yield from ((prefix + name, class_metrics) for name, class_metrics in set_metrics["classes"].items())


def _build_lost_deferral_table(metrics: _Metrics) -> TextTable:
    """Return how many of the old guard's deferrals the new one accepts, in each set that shows what a disease loses."""
    rows = [
        [title, str(rate["of"]), _format_count(rate)]
        for title, set_metrics in _iter_sets(metrics)
        if (rate := set_metrics["newly_accepted"])["of"]
        and (set_metrics["kind"] == "unknown" or not set_metrics["in_sample"])
    ]
    return [["Set", "Deferred by the old guard", "Of those, now accepted"], *rows]


def _build_label_change_table(metrics: _Metrics) -> TextTable:
    changes = metrics["overall"]["label_changes"]
    rows = [[_format_label(change["old"]), _format_label(change["new"]), str(change["count"])] for change in changes]
    return [["Old label", "New label", "Images"], *rows]


def _build_guard_table(metrics: _Metrics) -> TextTable:
    formats: dict[str, tuple[str, Callable[[Any], str]]] = {
        "id": ("Id", str),
        "type": ("Type", str),
        "classes": ("Classes", ", ".join),
        "detector": ("Primary detector", str),
        "false_alarm": ("False-alarm rate", format_rate),
        "max_error": ("Max error", lambda rate: "no bound" if rate == 1 else format_rate(rate)),
        "per_class": ("Per class", lambda flag: "yes" if flag else "no"),
        "precision": ("Precision", str),
    }
    sides = metrics["old"], metrics["new"]
    rows = [[title, *(format_value(side[key]) for side in sides)] for key, (title, format_value) in formats.items()]
    if any(thresholds := [side.get("finding_thresholds", {}) for side in sides]):
        texts = (", ".join(f"{name} {value:g}" for name, value in values.items()) for values in thresholds)
        rows.append(["Finding thresholds", *(text or "default" for text in texts)])
    return [["Setting", "Old", "New"], *rows]


def _list_notes(metrics: _Metrics) -> list[str]:
    overall, notes = metrics["overall"], []
    for side, other, verb in (("new", "old", "adds"), ("old", "new", "lacks")):
        if names := [name for name in metrics[side]["classes"] if name not in metrics[other]["classes"]]:
            notes.append(f"The new guard {verb} the classes {', '.join(names)}.")
    if overall["old_errors"] or overall["new_errors"]:
        changes = [change for change in overall["decision_changes"] if "error" in (change["old"], change["new"])]
        notes.append(
            f"Error rows, which no deferral rate or accuracy counts: {overall['old_errors']} old, "
            f"{overall['new_errors']} new" + "".join("; {count} from {old} to {new}".format(**c) for c in changes) + "."
        )
    if any(set_metrics["in_sample"] for set_metrics in metrics["sets"].values()):
        notes.append("* In-sample: a guard was fitted on these images, so it does less well on similar new ones.")
    if metrics["out_of_fold"]:
        notes.append(
            f"{_OUT_OF_FOLD_TITLE}: the old guard's calibration images, each scored by a fit that had not seen it. It "
            "shows what to expect on new known images, and is in no total."
        )
    has_unseen_disease = any(
        group["kind"] == "unknown" and not group["in_sample"] for group in metrics["sets"].values()
    )
    loses_deferrals = any(group["newly_accepted"]["count"] for _, group in _iter_sets(metrics))
    if loses_deferrals and not has_unseen_disease and metrics["old"]["id"] != metrics["new"]["id"]:
        notes.append(
            "No set is of a disease that is new to both guards. Where deferred known images are now accepted, expect "
            "such diseases to lose deferrals too; compare on unknown sets to measure that."
        )
    return notes + metrics["notes"]


def _iter_galleries(changed_sets: Sequence[ComparedSet]) -> Iterator[_Gallery]:
    """Yield each set's changes by direction, the newly accepted first, and the largest change of p-value first."""

    def get_direction(pair: DecisionPair) -> str:
        return f"{pair.old.outcome} to {pair.new.outcome}" if pair.has_changed_decision else "another label"

    for compared in changed_sets:
        pairs = [pair for pair in compared.pairs if pair.item.name]
        pairs.sort(key=lambda pair: -abs((pair.new.p_value or 0) - (pair.old.p_value or 0)))
        for direction in sorted(set(map(get_direction, pairs)), key=lambda text: (not text.endswith("accept"), text)):
            selected = [pair for pair in pairs if get_direction(pair) == direction]
            yield _Gallery(f"{compared.name}: {direction}", len(selected), selected[:_PAIRS_PER_GALLERY])


def _encode_pair_image(pair: DecisionPair, preprocessing: Preprocessing) -> str | None:
    """Return a data URI of the pair's frame, or None if it cannot be decoded again."""
    thumbnail = pair.thumbnail
    if pair.item.source is not None:
        frames = (frame for frame in read_frames(pair.item, preprocessing) if frame.index == pair.frame_index)
        if (frame := next(frames, None)) and frame.pixels is not None:
            thumbnail = rendering.encode_thumbnail(preprocessing, frame.pixels)
    return encode_data_uri(thumbnail, "jpeg") if thumbnail else None
