"""Tables that demur wrote, read as input: their detection, the rows that a person has reviewed, and those rows' images.

The `label` of such a table is a prediction, or a label that an audit doubts, so it is never taken as true.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal

from demur.data.classes import join_findings
from demur.data.files import ImagePathResolver, read_medmnist
from demur.data.in_memory import MEMORY_NAME, is_embeddings_file, make_embedding_items
from demur.data.tables import (
    MISSING_VALUES,
    MissingLabelsError,
    Table,
    TableOptions,
    annotate_items,
    make_embedding_row_items,
    normalize_column_name,
    parse_labels,
)
from demur.errors import DemurError, format_command, format_option, is_cli_syntax
from demur.io.records import OOD_LABEL, Item, Label, normalize_name
from demur.options import GroupNames, parse_names
from demur.utils.console import logger
from demur.utils.outputs import unescape_formula

type Producer = Literal["score", "discover", "audit", "cases"]

STRONG_FINDING_THRESHOLD = 0.5
"""The `strength` from which an audit's finding is more likely a fault than a hard case."""
OOD_REVIEW = "unknown"
"""The review that makes an image an example to defer."""

_REVIEW_COLUMN = "review"
_JUNK_REVIEW = "junk"  # the service's name for `OOD_REVIEW`
_DECISIONS = {"accept", "defer", "error"}
_FINDINGS = {"unreadable", "leak", "outlier", "label", "duplicate"}
_GENERATED_COLUMNS = {"label", "candidates", "decision", "reason", "found", "group", "finding", "suggestion"}
# Reviews that comment on a row without naming its class.
_VERDICTS = {
    "ok", "okay", "yes", "y", "no", "n", "x", "true", "false", "correct", "incorrect", "right", "wrong", "agree",
    "disagree", "confirm", "confirmed", "done", "reviewed", "accept", "accepted", "defer", "deferred", "reject", "keep",
    "drop", "remove", "delete", "skip", "unsure", "✓", "✔",
}  # fmt: skip


class UnreviewedTableError(DemurError):
    """Raised when a table that demur wrote is given as labels, and no person has reviewed any row."""


def detect_producer(table: Table) -> Producer | None:
    """Return the command that wrote `table`, or None. Columns may have been added, deleted or reordered since."""
    keys = set(table.header.keys)

    def has_only_values(key: str, values: set[str]) -> bool:
        return bool(cells := _get_distinct_cells(table, key)) and cells <= values

    if len(keys & {"finding", "strength", "suggestion", "otherframe"}) > 1 or has_only_values("finding", _FINDINGS):
        return "audit"
    has_scores = bool(keys & {"pvalue", "scorefusion"}) or has_only_values("decision", _DECISIONS)
    if "found" in keys and (has_scores or keys & {"group", "score"}):
        return "discover"
    if has_scores or len(keys & {"frame", "confidence", "score", "reason"}) > 2:
        return "cases" if {"case", "guard"} <= keys else "score"
    return "discover" if {"frame", "group", "score"} <= keys else None


def is_review_table(table: Table, options: TableOptions) -> bool:
    """Return whether a person's reviews, and no column of labels, say what the images of `table` are."""
    if detect_producer(table) or options.group or options.accept_suggestions:
        return True
    if options.label_column:
        return normalize_column_name(options.label_column) == _REVIEW_COLUMN
    if not (reviews := _get_distinct_cells(table, _REVIEW_COLUMN)):
        return False
    try:  # it may be an output of which only a few columns are left
        parse_labels(table, None)
    except MissingLabelsError:
        return True
    if (labels := _get_distinct_cells(table, "label")) and reviews & {*labels, OOD_REVIEW}:
        option = format_option("label_column")
        raise DemurError(f"{table.header.path}: 'label' and 'review' could each be the label; choose with {option}")
    return False


def read_reviewed_items(table: Table, options: TableOptions) -> list[Item]:
    """Return the images that a person has labelled. An example to defer has the label `OOD_LABEL`.

    A cell of the column `review`, or of `options.label_column`, overrides a row's group or suggestion.
    """
    labels = _get_group_labels(table, options.group) if options.group else {}
    labels |= _get_suggested_labels(table) if options.accept_suggestions else {}
    reviews = _get_review_labels(table, options.label_column)
    if not (labels or reviews):
        raise UnreviewedTableError(_describe_unreviewed(table, options))
    indices = [*reviews, *(index for index in labels if index not in reviews)]
    first_rows: dict[object, tuple[int, Item]] = {}  # an audit has several rows for one image, strongest first
    for index, item in zip(indices, _locate_rows(table, indices, options), strict=True):
        item.label = reviews[index] if index in reviews else labels[index]
        first_index, first = first_rows.setdefault((item.name, item.row, *(item.selected_frames or ())), (index, item))
        if index in reviews and normalize_name(str(first.label)) != normalize_name(str(item.label)):
            lines = f"lines {table.rows[first_index][0]} and {table.rows[index][0]}"
            raise DemurError(f"{table.header.path}, {lines}: {item.name} has two different reviews")
    logger.info("%s: %d of %d rows have a review", table.header.path.name, len(indices), len(table.rows))
    items = [item for _, item in sorted(first_rows.values(), key=lambda entry: entry[0])]
    return _merge_frames(items)


def read_listed_items(table: Table, options: TableOptions) -> list[Item]:
    """Return each file and each array row that an output table lists, once and without a label.

    A file is read whole, since a decision on it must not rest on only some of its frames.
    """
    items: dict[object, Item] = {}
    for item in _locate_rows(table, list(range(len(table.rows))), options):
        item.selected_frames = None
        first = items.setdefault((item.name, item.row), item)
        first.columns = {name: cell if cell == item.columns[name] else "" for name, cell in first.columns.items()}
    return list(items.values())


def _get_distinct_cells(table: Table, key: str) -> set[str]:
    return set(map(normalize_name, set(table.get_cells(key)))) - {""}


def _parse_index(cell: str) -> int | None:
    """Return the integer in `cell`, also if it is written 2.0 or 2,00, or None."""
    integer, _, fraction = cell.lstrip("'").replace(",", ".").partition(".")
    return int(integer) if integer.isdecimal() and not fraction.strip("0") else None


def _parse_group_names(group: GroupNames) -> dict[int, str]:
    if isinstance(group, Mapping):
        entries = [f"{number}={name or ''}" for number, name in group.items()]
    else:
        entries = [group] if isinstance(group, str) else list(map(str, group or ()))
    names: dict[int, str] = {}
    for entry in entries:
        number_text, _, name = map(str.strip, entry.partition("="))
        if (number := _parse_index(number_text)) is None or not name or "=" in name:
            raise DemurError(f"{format_option('group')} has {entry!r}; expected one N=CLASS, such as 1=erythroblast")
        if names.setdefault(number, name) != name:
            raise DemurError(f"{format_option('group')} names group {number} both {names[number]!r} and {name!r}")
    return names


def _get_group_labels(table: Table, group: GroupNames) -> dict[int, Label]:
    """Return the label of each row in a named group, by row index. A row whose `found` was set to false is omitted."""
    names, path = _parse_group_names(group), table.header.path
    if "group" not in table.header.keys:
        raise DemurError(
            f"{format_option('group')} needs a table from {format_command('discover')}; {path} has no groups"
        )
    numbers = [
        None if normalize_name(found) in ("false", "0", "no") else _parse_index(cell)
        for cell, found in zip(table.get_cells("group"), table.get_cells("found"), strict=True)
    ]
    if missing := sorted(names.keys() - set(numbers)):
        available = ", ".join(map(str, sorted(set(filter(None, numbers))))) or "none"
        raise DemurError(f"{path} has no group {missing[0]}; its groups: {available}")
    labels = {number: OOD_LABEL if normalize_name(name) == OOD_REVIEW else name for number, name in names.items()}
    return {index: labels[number] for index, number in enumerate(numbers) if number is not None and number in labels}


def _get_suggested_labels(table: Table) -> dict[int, Label]:
    """Return the suggestion of each strong finding, by row index, strongest first."""
    if "suggestion" not in table.header.keys:
        raise DemurError(
            f"{format_option('accept_suggestions', True)} needs a table from {format_command('audit')}; "
            f"{table.header.path} has no column 'suggestion'"
        )
    suggestions, cells = parse_labels(table, "suggestion").values, table.get_cells("strength")
    strengths = {index: _parse_strength(cells[index]) for index, label in enumerate(suggestions) if label is not None}
    indices = [index for index, strength in strengths.items() if strength >= STRONG_FINDING_THRESHOLD]
    if weak_count := len(strengths) - len(indices):
        logger.warning(
            f"Did not accept {weak_count} suggestions with a strength under {STRONG_FINDING_THRESHOLD}, most of which "
            f"are wrong. To use one, write its class in a column {_REVIEW_COLUMN!r}"
        )
    return {index: _unescape_label(suggestions[index]) for index in sorted(indices, key=lambda i: -strengths[i])}


def _parse_strength(cell: str) -> float:
    """Return the number in `cell`. A row without one was added or trimmed by a person, and counts as strong."""
    try:
        return float(cell.lstrip("'").replace(",", "."))
    except ValueError:
        return STRONG_FINDING_THRESHOLD


def _unescape_label(label: Label) -> Label:
    return unescape_formula(label) if isinstance(label, str) else label


def _get_review_labels(table: Table, label_column: str | None) -> dict[int, Label]:
    """Return the label of each row that a person has filled in, by row index."""
    path = table.header.path
    if generated := [name for name in parse_names(label_column) if normalize_column_name(name) in _GENERATED_COLUMNS]:
        raise DemurError(
            f"{path}: demur wrote the column {generated[0]!r}, so it holds no true labels. If a person has checked "
            f"every cell of it, rename it to {_REVIEW_COLUMN!r}"
        )
    if not label_column and _REVIEW_COLUMN not in table.header.keys:
        return {}
    parsed, labels = parse_labels(table, label_column or _REVIEW_COLUMN), dict[int, Label]()
    for index, message in parsed.errors.items():
        raise DemurError(f"{message} ({path.name}, line {table.rows[index][0]})")
    class_keys = _get_distinct_cells(table, "label") - {OOD_REVIEW}
    for index, label in enumerate(parsed.values):
        key = normalize_name(join_findings(label))
        if key in class_keys or label == ():
            labels[index] = _unescape_label(label)
        elif key in (OOD_REVIEW, _JUNK_REVIEW):
            labels[index] = OOD_LABEL
        elif key in _VERDICTS and not label_column:
            raise DemurError(
                f"{path}, line {table.rows[index][0]}: the review is {key!r}; expected the image's class, "
                f"{OOD_REVIEW!r} or a blank. If it is a class, set {format_option('label_column', _REVIEW_COLUMN)}"
            )
        elif key not in MISSING_VALUES:
            labels[index] = _unescape_label(label)
    return labels


def _describe_unreviewed(table: Table, options: TableOptions) -> str:
    path, producer = table.header.path, detect_producer(table)
    if options.accept_suggestions:
        return f"{path} has no review, and no suggestion with a strength of {STRONG_FINDING_THRESHOLD} or more"
    if producer is None or options.label_column:
        return f"{path} has no label in the column {options.label_column or _REVIEW_COLUMN!r}"
    learn = format_command("learn")
    groups = "--group 1=CLASS --group 2=unknown" if is_cli_syntax() else "group={1: 'CLASS', 2: 'unknown'}"
    alternatives = {
        "score": f"name a column of true labels with {format_option('label_column')}",
        "discover": f"name the groups for {learn}, with {groups}",
        "audit": f"run {learn} with {format_option('accept_suggestions', True)}",
        "cases": f"review the cases in the service, and give {learn} the store's directory",
    }
    content = "the labels that it doubts" if producer == "audit" else "a guard's predictions"
    return (
        f"{path} is the output of `{producer}`: it holds {content}, and no person's review. Fill in a column "
        f"{_REVIEW_COLUMN!r} with the class of each image that was checked, or {OOD_REVIEW!r} for an example to defer; "
        f"only those rows count. Or {alternatives[producer]}"
    )


def _locate_rows(table: Table, indices: list[int], options: TableOptions) -> list[Item]:
    """Return an item for each of the rows at `indices`. If its image cannot be found, its source is that error."""
    subset = Table(table.header, [table.rows[index] for index in indices])
    if options.embeddings is not None:
        all_items = _locate_embeddings(table, options)
        return annotate_items(subset, [all_items[index] for index in indices], options)
    column, locator, items = table.find_image_columns(options)[0], _ImageLocator(table.header.path, options), []
    columns = zip(*map(subset.get_cells, ("frame", "x", "y")), strict=True)
    for (line, row), (frame, x_cell, y_cell) in zip(subset.rows, columns, strict=True):
        x, y = _parse_index(x_cell), _parse_index(y_cell)
        try:
            item = locator.locate(unescape_formula(row[column]), frame, None if x is None or y is None else (x, y))
        except DemurError as error:
            item = Item(row[column], DemurError(f"{error} ({table.header.path.name}, line {line})"))
        items.append(item)
    return annotate_items(subset, items, options)


def _locate_embeddings(table: Table, options: TableOptions) -> list[Item]:
    """Return each row's embedding: the one that `frame` indexes, so the table may be sorted or filtered. If the frames
    are not distinct, the table is of images, and has a row for each embedding."""
    frames = [frame for cell in table.get_cells("frame") if (frame := _parse_index(cell)) is not None]
    if len(set(frames)) < len(table.rows):
        return make_embedding_row_items(table, options)
    items = make_embedding_items(options.embeddings)
    if max(frames) >= len(items):
        raise DemurError(
            f"{table.header.path} refers to row {max(frames)} of the embeddings, and {format_option('embeddings')} has "
            f"{len(items)} rows; expected the whole array that was scored"
        )
    names = table.get_cells("path")
    return [replace(items[frame], name=name or items[frame].name) for frame, name in zip(frames, names, strict=True)]


class _ImageLocator:
    """Finds the image of an output's row. Its path is relative to the working directory of the command that wrote it,
    which is taken to be today's, the table's directory, or else one above that."""

    def __init__(self, table_path: Path, options: TableOptions) -> None:
        self._options, self._directory = options, table_path.parent
        self._resolver = ImagePathResolver(options.get_image_directory(table_path))
        self._find_file, self._read_array = cache(self._search_file), cache(_read_array_items)

    def locate(self, cell: str, frame_cell: str, tile_corner: tuple[int, int] | None) -> Item:
        if self._options.form == "vector" and not is_embeddings_file(cell):
            raise DemurError(f"give the embeddings that were scored, with {format_option('embeddings')}")
        if cell == MEMORY_NAME:
            raise DemurError("the image was scored in memory; pass the images themselves, which `frame` indexes")
        file, frame = self._find_file(cell), _parse_index(frame_cell)
        if frame is None and frame_cell:
            raise DemurError(f"the frame is {frame_cell!r}; expected an index from 0")
        if not (is_embeddings_file(file) or file.lower().endswith(".npz")):
            return Item(file, file, selected_frames=None if frame is None else {frame: tile_corner})
        rows = self._read_array(file)
        if frame is None or frame >= len(rows):
            raise DemurError(f"the frame is {frame_cell!r}; expected the index of one of the file's {len(rows)} rows")
        return replace(rows[frame], label=None)

    def _search_file(self, cell: str) -> str:
        if cell and not self._options.images:
            path = cell if os.path.lexists(cell) else cell.replace("\\", "/")
            candidates = [directory / path for directory in (Path(), self._directory)]
            matches = [candidate for candidate in candidates if os.path.isfile(candidate)]  # noqa: PTH113
            if len(matches) > 1 and not matches[0].samefile(matches[1]):
                option = format_option("images")
                raise DemurError(f"the name is ambiguous: it could be {matches[0]} or {matches[1]}; set {option}")
            ancestors = (directory / path for directory in self._directory.absolute().parents)
            for match in matches or filter(os.path.isfile, ancestors):
                return str(match)
        return self._resolver.find(cell)


def _read_array_items(file: str) -> list[Item]:
    return make_embedding_items(file) if is_embeddings_file(file) else read_medmnist(Path(file))


def _merge_frames(items: list[Item]) -> list[Item]:
    """Return one item for each file and label, so that a slide is not decoded again for each tile.

    A row that stands for several frames names the highest-scoring one. That frame is the example to defer, but a class
    applies to the whole file: a threshold that was set on the worst frames alone would be too high.
    """
    merged: dict[object, Item] = {}
    first_by_file: dict[str, Item] = {}
    for item in items:
        if item.label != OOD_LABEL and (_parse_index(item.columns.get("frames", "")) or 0) > 1:
            item.selected_frames = None
        first = merged.setdefault((item.name, item.row, item.label, item.split), item)
        if first.selected_frames is None or item.selected_frames is None:
            first.selected_frames = None
        else:
            first.selected_frames.update(item.selected_frames)
        if isinstance(item.source, str) and (sibling := first_by_file.setdefault(item.name, first)) is not first:
            for member in (sibling, first):  # the frames of one file stay in one split
                member.groups = tuple(dict.fromkeys([*member.groups, f"file {item.name}"]))
    return list(merged.values())
