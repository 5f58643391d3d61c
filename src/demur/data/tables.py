"""Label tables in CSV files, Excel files or DataFrames: their header, column roles and label encoding."""

import csv
import io
import os
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from demur.data.classes import FINDING_SEPARATOR, split_findings
from demur.data.files import ImagePathResolver
from demur.data.in_memory import make_embedding_items
from demur.data.patients import compile_group_pattern
from demur.errors import DemurError, describe_exception, format_option
from demur.io.limits import MAX_TABLE_BYTES
from demur.io.preprocessing import InputForm
from demur.io.records import SPLIT_ALIASES, Item, Label, normalize_name
from demur.options import GroupNames, parse_names
from demur.utils.console import logger

if TYPE_CHECKING:
    import pandas as pd

type NumberedRow = tuple[int, list[str]]  # a line number and the cells

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xlsm", ".xls", ".ods")
MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "-", "?")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_DATA_FRAME_PATH = Path("<DataFrame>")
_HEADER_SEARCH_ROWS = 50
_MAX_TYPO_FRACTION = 0.1  # a column with more numbers other than 1, 0 and -1 is a count or a measurement

# Normalized column names, in order of preference.
_IMAGE_COLUMNS = (
    "path", "imagepath", "filepath", "imgpath", "filename", "file", "imagefile", "image", "imagename", "imageid",
    "imageindex", "img", "imgid", "isicid", "id", "name",
)  # fmt: skip
_LABEL_COLUMNS = (
    "label", "labels", "class", "classname", "dx", "diagnosis", "diagnostic", "target", "category", "finding",
    "findinglabels", "findinglabel",
)  # fmt: skip
_GROUP_COLUMNS = ("patientid", "patient", "lesionid", "subjectid", "subject", "caseid", "slideid", "groupid")
_SPLIT_COLUMNS = ("split", "subset", "set", "partition")
_METADATA_COLUMNS = ("sex", "gender", "age", "fold", "kfold", "index", "unnamed0", "")


class MissingLabelsError(DemurError):
    """Raised when the data has images but no recognizable labels."""


@dataclass(frozen=True)
class TableOptions:
    """The values of `TableKeywords`, and those of `ReviewKeywords` that select rows.

    `form` is internal: it says how arrays and tensors are interpreted.
    """

    images: str | os.PathLike[str] | None = None
    image_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    group_pattern: str | None = None
    embeddings: Any = None
    form: InputForm = "image"
    group: GroupNames = None
    accept_suggestions: bool = False

    def __post_init__(self) -> None:
        if self.group_pattern is not None:
            compile_group_pattern(self.group_pattern)
            if self.ignore_groups:
                options = format_option("group_pattern"), format_option("group_column", "none")
                raise DemurError(f"give {' or '.join(options)}, not both")

    def drop_user_options(self) -> "TableOptions":
        """Return the options for a secondary input, which the user's options do not describe."""
        return TableOptions(form=self.form)

    def get_image_directory(self, table_path: Path) -> Path:
        return Path(self.images) if self.images else table_path.parent

    @property
    def ignore_groups(self) -> bool:
        return self.group_column is not None and self.group_column.lower() == "none"


def normalize_column_name(name: str) -> str:
    """Return a key that is equal for `Image ID`, `image_id` and `ImageId`."""
    return re.sub(r"[\W_]", "", normalize_name(name))


class TableHeader:
    """A table's column `names` and their normalized `keys`."""

    def __init__(self, path: Path, names: list[str]) -> None:
        self.path, self.names = path, names
        self.keys = [normalize_column_name(name) for name in names]

    def find_columns(self, name: str | None, default_keys: Sequence[str], keyword: str) -> list[int]:
        """Return the index of the column `name`, the value of `keyword`, or else those of the `default_keys`."""
        keys = [normalize_column_name(name)] if name else default_keys
        columns = [self.keys.index(key) for key in keys if key in self.keys]
        if name and not columns:
            raise DemurError(self.describe_missing_column(f"is called {name!r}", keyword))
        if columns and self.keys.count(self.keys[columns[0]]) > 1:
            raise DemurError(f"{self.path} has two columns called {self.names[columns[0]]!r}; rename one")
        return columns

    def describe_missing_column(self, predicate: str, keyword: str) -> str:
        names = ", ".join(filter(None, self.names))[:400]
        return f"no column of {self.path} {predicate}; set {format_option(keyword)} to one of: {names}"


class Table(NamedTuple):
    """A table's header and its non-blank rows, as text."""

    header: TableHeader
    rows: list[NumberedRow]

    def get_cells(self, key: str) -> list[str]:
        """Return the cells of the column with this normalized name, or blanks if there is no such column."""
        if key not in self.header.keys:
            return [""] * len(self.rows)
        column = self.header.keys.index(key)
        return [row[column] for _, row in self.rows]

    def find_image_columns(self, options: TableOptions) -> list[int]:
        """Return the columns that may name the images, best first. Only a table of embeddings can have none."""
        columns = self.header.find_columns(options.image_column, _IMAGE_COLUMNS, "image_column")
        if not columns and options.embeddings is None:
            raise DemurError(self.header.describe_missing_column("names the images", "image_column"))
        return columns

    def find_group_columns(self, options: TableOptions) -> list[int]:
        if options.ignore_groups:
            return []
        return self.header.find_columns(options.group_column, _GROUP_COLUMNS, "group_column")


def open_table(source: "Path | pd.DataFrame", options: TableOptions) -> Table:
    """Return the table in a file or a DataFrame. The paths in a DataFrame are relative to the working directory."""
    if isinstance(source, Path):
        header_keys = [normalize_column_name(options.image_column)] if options.image_column else [*_IMAGE_COLUMNS]
        if options.embeddings is not None:  # such a table needs no image column
            explicit_names = filter(None, (options.label_column, options.group_column))
            header_keys += [*_LABEL_COLUMNS, *_GROUP_COLUMNS, *map(normalize_column_name, explicit_names)]
        path, (names, rows) = source, read_sheet(source, header_keys)
    else:
        frame = source.reset_index([name for name in source.index.names if name and name not in source.columns])
        values = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
        path, names = _DATA_FRAME_PATH, list(map(_to_text, frame.columns))
        rows = [(line, list(map(_to_text, cells))) for line, cells in enumerate(values, 1)]
    if not rows:
        raise DemurError(f"{path} has a header but no rows")
    return Table(TableHeader(path, names), rows)


def read_table(table: Table, options: TableOptions, with_labels: bool) -> list[Item]:
    """Return an item for each row. If its file is missing or its label is invalid, its source is that error."""
    make_items = _make_file_row_items if options.embeddings is None else make_embedding_row_items
    items = annotate_items(table, make_items(table, options), options)
    if with_labels:
        # A row of totals or units names no image, and must not decide which columns are one-hot.
        valid_rows = [index for index, item in enumerate(items) if not isinstance(item.source, DemurError)]
        reserved = {*table.find_image_columns(options), *table.find_group_columns(options)}
        labels = parse_labels(table, options.label_column, valid_rows, reserved)
        for item, label in zip(items, labels.values, strict=True):
            item.label = label
        for index, message in labels.errors.items():
            items[index].source = DemurError(f"{message} ({table.header.path.name}, line {table.rows[index][0]})")
    return items


def annotate_items(table: Table, items: list[Item], options: TableOptions) -> list[Item]:
    """Set the groups, split and columns of each row's item, in place, and return `items`."""
    names, group_columns = table.header.names, table.find_group_columns(options)
    for item, (_, row), split in zip(items, table.rows, _parse_splits(*table), strict=True):
        ids = [(names[column], _normalize_id(row[column])) for column in group_columns]
        item.groups = tuple(f"{name} {group_id}" for name, group_id in ids if group_id not in MISSING_VALUES)
        item.split, item.columns = split, dict(zip(names, row, strict=True))
    return items


def _make_file_row_items(table: Table, options: TableOptions) -> list[Item]:
    path, column = table.header.path, table.find_image_columns(options)[0]
    resolver, items = ImagePathResolver(options.get_image_directory(path)), []
    for line, row in table.rows:
        try:
            items.append(Item(file := resolver.find(row[column]), file))
        except DemurError as error:
            items.append(Item(row[column], DemurError(f"{error} ({path.name}, line {line})")))
    return items


def make_embedding_row_items(table: Table, options: TableOptions) -> list[Item]:
    """Return an item for each embedding, named by the table's image column if it has one."""
    columns, items = table.find_image_columns(options), make_embedding_items(options.embeddings)
    if len(items) != len(table.rows):
        raise DemurError(
            f"{table.header.path} has {len(table.rows)} rows that are not blank, and {format_option('embeddings')} has "
            f"{len(items)}; expected one embedding for each row, in the same order"
        )
    for item, (_, row) in zip(items, table.rows, strict=True):
        if columns and row[columns[0]]:
            item.name = row[columns[0]]
    return items


def _normalize_id(cell: str) -> str:
    """Return a key that is equal for 12 and 12.0, which pandas writes in an integer column that has a blank."""
    key = normalize_name(cell)
    return integer if (integer := key.removesuffix(".0")).isdecimal() else key


def _parse_splits(header: TableHeader, rows: list[NumberedRow]) -> list[str | None]:
    for column in header.find_columns(None, _SPLIT_COLUMNS, ""):
        splits = [SPLIT_ALIASES.get(normalize_name(row[column])) for _, row in rows]
        if all(splits):
            return splits
        if any(splits):
            line, row = rows[splits.index(None)]
            raise DemurError(f"{header.path}, line {line}: the split is {row[column]!r}; expected train, val or test")
    return [None] * len(rows)


class RowLabels(NamedTuple):
    """The label of each row, and an error message by row index for each row with an invalid cell."""

    values: list[Label]
    errors: dict[int, str]


class _CellType(Enum):
    """The meaning of a cell in an indicator (one-hot or multi-hot) column."""

    PRESENT = auto()
    ABSENT = auto()
    UNCERTAIN = auto()
    BLANK = auto()
    MISSING = auto()
    NUMBER = auto()
    TEXT = auto()


_INVALID_CELL_TYPES = (_CellType.MISSING, _CellType.NUMBER, _CellType.TEXT)
_CELL_TYPE_BY_NUMBER = {1.0: _CellType.PRESENT, 0.0: _CellType.ABSENT, -1.0: _CellType.UNCERTAIN}
_CELL_TYPE_BY_TEXT = dict.fromkeys(MISSING_VALUES, _CellType.MISSING)
_CELL_TYPE_BY_TEXT |= {"": _CellType.BLANK, "true": _CellType.PRESENT, "false": _CellType.ABSENT}


def parse_labels(
    table: Table, label_column: str | None, valid_rows: list[int] | None = None, reserved: Collection[int] = ()
) -> RowLabels:
    """Parse one column of names, or indicator columns outside `reserved`. Only `valid_rows` decide the encoding."""
    header, rows = table.header, [row for _, row in table.rows]
    valid_rows = valid_rows or list(range(len(rows)))
    if len(names := parse_names(label_column)) > 1 and normalize_column_name(label_column or "") not in header.keys:
        columns = [header.find_columns(name, (), "label_column")[0] for name in names]
        return _parse_indicator_columns(header, rows, valid_rows, columns)
    columns = header.find_columns(label_column, _LABEL_COLUMNS, "label_column")
    if len(columns) > 1 and header.keys[columns[0]] != "label":
        text = " and ".join(repr(header.names[column]) for column in columns)
        raise DemurError(f"{header.path}: {text} could each be the label; choose with {format_option('label_column')}")
    if columns:
        return RowLabels(_parse_name_column([row[columns[0]] for row in rows], valid_rows), {})
    candidates = [i for i, key in enumerate(header.keys) if i not in reserved and key not in _METADATA_COLUMNS]
    columns = [column for column in candidates if _is_indicator_column(rows[index][column] for index in valid_rows)]
    if len(columns) < 2:
        raise MissingLabelsError(header.describe_missing_column("holds the labels", "label_column"))
    if ignored := ", ".join(header.names[column] for column in candidates if column not in columns):
        logger.info("%s: the labels are in %d columns, and not in %s", header.path.name, len(columns), ignored)
    return _parse_indicator_columns(header, rows, valid_rows, columns)


def _parse_name_column(cells: list[str], valid_rows: list[int]) -> list[Label]:
    if not any(FINDING_SEPARATOR in cells[index] for index in valid_rows):
        return [cell or None for cell in cells]
    findings = {cell: split_findings(cell) for cell in set(cells)}
    return [findings[cell] or None for cell in cells]


def _classify_cell(cell: str) -> _CellType:
    text = normalize_name(cell).lstrip("'").replace("\N{MINUS SIGN}", "-")
    if text in _CELL_TYPE_BY_TEXT:
        return _CELL_TYPE_BY_TEXT[text]
    try:
        return _CELL_TYPE_BY_NUMBER.get(float(text.replace(",", ".")), _CellType.NUMBER)
    except ValueError:
        return _CellType.TEXT


def _is_indicator_column(cells: Iterable[str]) -> bool:
    """Return whether the cells are 1, 0, -1 or blank, apart from a few invalid ones."""
    counts: Counter[_CellType] = Counter()
    for cell, count in Counter(cells).items():
        counts[_classify_cell(cell)] += count
    valid_count, number_count = sum(counts[value] for value in _CELL_TYPE_BY_NUMBER.values()), counts[_CellType.NUMBER]
    has_few_numbers = number_count <= max(1, _MAX_TYPO_FRACTION * valid_count)
    return valid_count > 0 and valid_count >= number_count + counts[_CellType.TEXT] and has_few_numbers


def _parse_indicator_columns(
    header: TableHeader, rows: list[list[str]], valid_rows: list[int], columns: Collection[int]
) -> RowLabels:
    positives: list[list[str]] = [[] for _ in rows]
    invalid_column_by_row: dict[int, int] = {}
    uncertain_count = 0
    for column in columns:
        cells = [row[column] for row in rows]
        cell_types = {cell: _classify_cell(cell) for cell in set(cells)}
        for index, cell_type in enumerate(map(cell_types.__getitem__, cells)):
            if cell_type is _CellType.PRESENT:
                positives[index].append(header.names[column])
            elif cell_type is _CellType.UNCERTAIN:
                uncertain_count += 1
            elif cell_type in _INVALID_CELL_TYPES:
                invalid_column_by_row.setdefault(index, column)
    if uncertain_count:
        logger.warning("%s: %d cells are -1 (uncertain), which counts as absent", header.path.name, uncertain_count)
    errors = {}
    for index in invalid_column_by_row.keys() & valid_rows:
        column = invalid_column_by_row[index]
        errors[index] = f"the column {header.names[column]!r} has {rows[index][column]!r}; expected 1, 0, -1 or a blank"
        # The row gets a label so that skipping it is detected if it is the only row of its class.
        positives[index] = positives[index] or [header.names[column]]
    if any(len(positives[index]) > 1 for index in valid_rows):
        return RowLabels([tuple(names) for names in positives], errors)
    return RowLabels([names[0] if names else None for names in positives], errors)


def read_sheet(path: Path, header_keys: Collection[str]) -> tuple[list[str], list[NumberedRow]]:
    """Return the header and the non-blank rows of a CSV or Excel file, as text.

    The header is the row with the most cells among those that contain one of the `header_keys`, so title rows above it
    are ignored. That choice also selects the delimiter or the worksheet.
    """
    best: tuple[tuple[bool, int], list[str], Iterator[NumberedRow]] | None = None
    try:
        for raw_rows in _iter_candidate_sheets(path):
            rows: Iterator[NumberedRow] = (
                (line, cells) for line, raw in enumerate(raw_rows, 1) if any(cells := list(map(_to_text, raw)))
            )
            first_rows: list[NumberedRow] = []
            try:
                first_rows.extend(islice(rows, _HEADER_SEARCH_ROWS))
            except csv.Error as error:  # an error of the file only if this delimiter is selected
                rows = _raise_on_iteration(error)
            for index, (_, cells) in enumerate(first_rows):
                has_key = any(normalize_column_name(cell) in header_keys for cell in cells)
                score = has_key, sum(map(bool, cells))
                if (has_key or not index) and (best is None or score > best[0]):
                    best = score, cells, chain(first_rows[index + 1 :], rows)
        if best is None:
            raise DemurError(f"{path} is empty")
        header, body = best[1], list(best[2])
    except csv.Error as error:
        raise DemurError(f"{path} has a quote that is not closed, or text right after one: {error}") from error
    except (OSError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise DemurError(f"{path} cannot be read as a table: {describe_exception(error)}") from error
    for line, cells in body:
        if any(cells[len(header) :]):
            raise DemurError(f"{path}, line {line}: more cells than the header's {len(header)}; is a quote missing?")
    return header, [(line, (cells + [""] * len(header))[: len(header)]) for line, cells in body if cells != header]


def _raise_on_iteration(error: csv.Error) -> Iterator[Any]:
    yield from ()
    raise error


def _iter_candidate_sheets(path: Path) -> Iterator[Iterator[Any]]:
    """Yield a row iterator for each worksheet of a workbook, or for each possible delimiter of a text file."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods"):
        raise DemurError(f"{path}: {suffix} is not supported; save this table as .xlsx or .csv")
    if suffix in (".xlsx", ".xlsm"):
        import openpyxl

        with zipfile.ZipFile(path) as archive:
            _check_table_size(path, sum(member.file_size for member in archive.infolist()))
        for sheet in openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some writers store wrong dimensions
            yield sheet.iter_rows(values_only=True)
        return
    _check_table_size(path, path.stat().st_size)
    text = _read_text(path)
    for delimiter in ",;\t|":
        yield csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)


def _read_text(path: Path) -> str:
    import chardet

    content = path.read_bytes()
    encoding = chardet.detect(content, max_bytes=MAX_TABLE_BYTES, include_encodings=_ENCODINGS)["encoding"]
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        raise DemurError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8") from error


def _check_table_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise DemurError(f"{path} has {byte_count:,} bytes, past the limit of {MAX_TABLE_BYTES:,} for a table")


def _to_text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return "" if cell is None else str(cell).replace("\0", "").strip()
