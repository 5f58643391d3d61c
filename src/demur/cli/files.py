"""Listing a command's inputs, and checking before the long work that no output would overwrite one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from demur.cases.repository import DATABASE_FILE_NAME
from demur.data.sources import DataSource, load_inputs
from demur.data.tables import TableOptions
from demur.errors import DemurError
from demur.options import FilePath, TableKeywords, build_options
from demur.serialization.container import get_memory_path
from demur.utils.outputs import check_output_path

type Input = DataSource | Path | str | None
"""A listed source, a path, a store of cases, or a model given as `file.py:function`."""


def pop_table_options(keywords: dict[str, Any]) -> TableOptions:
    """Return the options that list the inputs, and remove them from `keywords`.

    `group_column` stays, since its value 'none' also disables grouping by DICOM's PatientID during decoding.
    """
    table_options = build_options(TableOptions, keywords)
    for name in TableKeywords.__annotations__.keys() - {"group_column"}:
        keywords.pop(name, None)
    return table_options


def list_guard_files(guard: str, model: str | None) -> list[Input]:
    """Return the files that a guard is read from."""
    return [guard, get_memory_path(guard), model]


def expand_directory(path: str | None, table_options: TableOptions) -> Input:
    """Return the listed files if `path` is a directory, and else `path` itself."""
    if path and Path(path).is_dir():
        return load_inputs(path, replace(table_options, group_pattern=None, embeddings=None))
    return path


def check_output(output: FilePath | None, *inputs: Input) -> Path | None:
    """Return `output` as a path that is writable and is none of the `inputs`, or None if there is no output."""
    return None if output is None else check_output_path(output, _iter_input_paths(inputs))


def check_distinct_outputs(outputs: Mapping[str, str | None], *inputs: Input) -> None:
    """Check several outputs, keyed by their option, and that no two are the same file."""
    paths = [path.resolve() for output in outputs.values() if (path := check_output(output, *inputs))]
    if len(set(paths)) < len(paths):
        raise DemurError(f"{' and '.join(outputs)} name the same file")


def check_guard_output(output: str, *inputs: Input) -> None:
    """Check the paths of a new guard and of its memory file."""
    check_output(output, *inputs)
    check_output(get_memory_path(output), *inputs)


def _iter_input_paths(inputs: tuple[Input, ...]) -> Iterator[object]:
    for source in inputs:
        if isinstance(source, DataSource):
            yield from source.input_paths
        elif source is not None:
            yield from (source, str(source).rpartition(":")[0], Path(source, DATABASE_FILE_NAME))
