"""The terminal summary and the HTML report of `discover`: each cluster of discoveries and its nearest known class."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import date
from typing import NamedTuple

import numpy as np

from demur.data.classes import NO_FINDING, Classes
from demur.data.decoding import decode_frames
from demur.data.patients import count_patients
from demur.discovery.search import DiscoveryResult
from demur.errors import format_option, is_cli_syntax
from demur.io.preprocessing import Preprocessing
from demur.io.records import Frame, Item
from demur.reports.names import shorten_paths
from demur.reports.rendering import encode_thumbnail, render_page
from demur.utils.console import format_text_table
from demur.utils.outputs import encode_data_uri

_MAX_SUMMARY_GROUPS, _MAX_REPORT_GROUPS = 20, 30
_IMAGES_PER_GROUP, _EXAMPLES_PER_CLASS = 24, 6

type _Figure = tuple[str, str]  # an image's data URI and its file name; either may be empty


class ThumbnailStore:
    """A JPEG thumbnail of every frame, in an anonymous temporary file: the discoveries are known only at the end."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._preprocessing, self._offsets = preprocessing, [0]
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def add(self, frame: Frame) -> None:
        jpeg = b"" if frame.pixels is None else encode_thumbnail(self._preprocessing, frame.pixels)
        self._offsets.append(self._offsets[-1] + self._file.write(jpeg))

    def read_data_uri(self, index: int) -> str:
        self._file.seek(self._offsets[index])
        return encode_data_uri(self._file.read(self._offsets[index + 1] - self._offsets[index]), "jpeg")

    def close(self) -> None:
        self._file.close()


class _GroupSummary(NamedTuple):
    number: int
    indices: np.ndarray  # highest score first
    nearest_class: str  # the most frequent predicted label
    patient_count: int
    deferred_count: int


def _summarize_groups(result: DiscoveryResult) -> list[_GroupSummary]:
    groups, is_deferred = [], result.is_deferred
    for number in range(1, result.group_ids.max() + 1):
        indices = np.flatnonzero(result.group_ids == number)
        indices = indices[np.argsort(-result.scores[indices], kind="stable")]
        nearest_class = Counter(result.decisions[index].label or NO_FINDING for index in indices).most_common(1)[0][0]
        patient_count = count_patients(result.patient_ids[indices])
        groups.append(_GroupSummary(number, indices, nearest_class, patient_count, int(is_deferred[indices].sum())))
    return groups


def format_summary(result: DiscoveryResult) -> str:
    """Return the text that `demur discover` prints."""
    groups, min_count = _summarize_groups(result), result.min_discovery_count
    if not groups:
        limit = f" With this guard and a batch of this size, a discovery needs at least {min_count} new images."
        if min_count > result.scored_count:
            option = format_option("false_discovery")
            limit = f" Nothing could have been: the guard has too few known patients for this {option}."
        return (
            f"Nothing new was found among {result.scored_count} images.{limit if min_count > 1 else ''}\n"
            f"Scored one at a time, {result.is_deferred.sum()} are deferred, and those still need a person."
        )
    rows = [
        [str(number), nearest_class, str(len(indices)), str(patient_count), str(deferred_count)]
        for number, indices, nearest_class, patient_count, deferred_count in groups[:_MAX_SUMMARY_GROUPS]
    ]
    return (
        f"{result.is_found.sum()} of {result.scored_count} images look new. On average, at most "
        f"{100 * result.false_discovery:g}% of such discoveries are known images.\n\n"
        + format_text_table([["Group", "Nearest class", "Images", "Patients", "Deferred alone"], *rows], 2)
        + (f"\nand {len(groups) - len(rows)} smaller groups" if len(groups) > len(rows) else "")
        + f"\n\n{_format_next_step(len(groups))}"
    )


def _format_next_step(group_count: int) -> str:
    names = dict(list({1: "CLASS", 2: "unknown"}.items())[:group_count])
    command = f"guard.learn(table, group={names})"
    if is_cli_syntax():
        command = f"demur learn GUARD TABLE {' '.join(f'--group {n}={name}' for n, name in names.items())} -o NEW"
    return (
        "Next, have a person name each group: as a class, or as unknown to defer similar images. A column `review` in\n"
        f"the table names single images.\n  {command}"
    )


def load_class_examples(
    items: Iterable[Item], classes: Classes, preprocessing: Preprocessing
) -> dict[str, list[_Figure]]:
    """Return thumbnails of the first labeled images of each known class."""
    item_counts, examples = Counter[str](), defaultdict(list)
    for item in classes.interpret_items(items):
        if item.label is not None and classes.contains_label(item.label):
            name = classes.format_label(item.label) or NO_FINDING
            item_counts[name] += 1
            if item_counts[name] <= _EXAMPLES_PER_CLASS:
                pixels = next(decode_frames([(0, item)], preprocessing, 0)).pixels
                if pixels is not None:
                    examples[name].append((encode_data_uri(encode_thumbnail(preprocessing, pixels), "jpeg"), ""))
    return examples


def render_discovery_report(
    result: DiscoveryResult,
    guard_id: str,
    thumbnails: ThumbnailStore | None,
    class_examples: dict[str, list[_Figure]],
    show_paths: bool,
) -> str:
    """Return the report as HTML. A class without `class_examples` shows the batch's lowest-scoring accepted images."""
    names = shorten_paths(decision.origin.path for decision in result.decisions)

    def build_figure(index: int) -> _Figure:
        origin = result.decisions[index].origin
        suffix = f", frame {origin.frame_index + 1}" if origin.frame_index else ""
        name = names[origin.path] + suffix
        return thumbnails.read_data_uri(index) if thumbnails else "", name if show_paths else ""

    def build_typical_figures(label: str) -> list[_Figure]:
        is_accepted = [
            decision.outcome == "accept" and (decision.label or NO_FINDING) == label for decision in result.decisions
        ]
        indices = np.flatnonzero(is_accepted & ~result.is_found)
        order = np.argsort(result.scores[indices])
        return list(map(build_figure, indices[order][:_EXAMPLES_PER_CLASS]))

    groups = _summarize_groups(result)
    sections = [
        {
            "group": group,
            "figures": list(map(build_figure, group.indices[:_IMAGES_PER_GROUP])),
            "class_figures": class_examples.get(group.nearest_class) or build_typical_figures(group.nearest_class),
            "has_labeled_examples": group.nearest_class in class_examples,
        }
        for group in groups[:_MAX_REPORT_GROUPS]
    ]
    return render_page(
        "discovery.html",
        result=result,
        found_count=int(result.is_found.sum()),
        group_count=len(groups),
        other_deferred_count=int(np.sum(result.is_deferred & ~result.is_found)),
        sections=sections,
        guard_id=guard_id,
        date=date.today().isoformat(),
    )
