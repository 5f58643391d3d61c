"""Output files: validated before long work starts, locked against concurrent runs, and replaced atomically."""

import base64
import csv
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from demur.errors import DemurError, describe_exception
from demur.utils import distributed

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_PATTERN = re.compile(r"(?![+-]?\d+\.?\d*$)\s*[=+\-@\t\r]")


def check_output_path(path: str | os.PathLike[str], inputs: Iterable[object] = ()) -> Path:
    """Return `path`, or raise `DemurError` if it is not writable or is one of the `inputs`."""
    target = Path(path)
    if target.is_dir():
        raise DemurError(f"{target} is a directory; expected the path of a file to write")
    if not target.parent.is_dir():
        raise DemurError(f"cannot write {target}: the directory {target.parent} does not exist")
    if target.exists():
        if not target.is_file():
            raise DemurError(f"cannot write {target}: it is not a regular file")
        for source in inputs:
            if isinstance(source, str | os.PathLike) and Path(source).is_file() and target.samefile(source):
                raise DemurError(f"{target} is also an input and would be overwritten; choose another output")
    with _use_temporary_path(target) as temporary_path:
        temporary_path.touch()
    return target


def make_directory(path: str | os.PathLike[str]) -> Path:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DemurError(f"cannot create the directory {path}: {error.strerror}") from error
    return Path(path)


@contextmanager
def lock_output(output: Path | None) -> Iterator[None]:
    """Hold an exclusive lock on `output`, or raise at once: two runs would share its journal or checkpoint.

    The OS releases the lock of a killed process. Under `torchrun`, rank 0 holds the lock and all ranks raise together.
    """
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        message = None
        if output and distributed.is_main_process():
            try:
                target = output.resolve()
                lock_path = target.with_name(f".{target.name}.lock")
                stack.enter_context(FileLock(lock_path, blocking=False))
                stack.callback(_remove_lock_file, lock_path)
            except Timeout:
                message = f"another run is writing {output}; wait for it to end, or choose another output"
            except OSError as error:
                message = f"cannot write {output}: {error.strerror or describe_exception(error)}"
        if message := distributed.gather_objects(message)[0]:
            raise DemurError(message)
        yield


def _remove_lock_file(path: Path) -> None:
    """Delete the file before its release, after which it could be the next run's. Windows deletes it on release."""
    with suppress(OSError):
        path.unlink()


@contextmanager
def _use_temporary_path(target: Path) -> Iterator[Path]:
    temporary_path = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        yield temporary_path
    except OSError as error:
        raise DemurError(f"cannot write {target}: {error.strerror or describe_exception(error)}") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and renamed to `path` if the block succeeds."""
    target = Path(path).resolve()
    with _use_temporary_path(target) as temporary_path:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        temporary_path.replace(target)


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write several files atomically, replacing none until all have been written."""
    with ExitStack() as stack:
        for path, content in contents.items():
            stack.enter_context(write_atomically(path)).write_bytes(content)


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    write_files({Path(path): content})


def write_text(path: str | os.PathLike[str], text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: str | os.PathLike[str], content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def write_csv(path: str | os.PathLike[str], columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        write_csv_rows(stream, columns, rows)


def write_dataframe(path: str | os.PathLike[str], table: "pd.DataFrame") -> None:
    write_csv(path, list(table.columns), table.astype(object).where(table.notna(), None).to_dict("records"))


def write_csv_rows(stream: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write a header and `rows`. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    writer = csv.writer(stream)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(row.get(column)) for column in columns] for row in rows)


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA_PATTERN.match(value) else value


def unescape_formula(cell: str) -> str:
    """Return the text of a CSV cell without the apostrophe that `write_csv_rows` gave it."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell[1:]) else cell


def encode_data_uri(content: bytes, image_format: str) -> str:
    """Return an encoded image as a `data:` URI, for inlining in HTML."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
