"""User-facing exceptions, and helpers that format messages for the command line or for Python."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

_GUARD_METHODS = ("calibrate", "info", "learn", "score")  # commands that are methods of Guard in Python
_is_cli_syntax = False


class DemurError(ValueError):
    """Raised for an invalid input, option or environment. The message says how to correct it."""


class KeywordError(DemurError, TypeError):
    """Raised when a public function receives an unknown keyword argument."""


@contextmanager
def use_cli_syntax() -> Iterator[None]:
    """Format options and commands in command-line syntax for the duration of the block."""
    global _is_cli_syntax
    previous, _is_cli_syntax = _is_cli_syntax, True
    try:
        yield
    finally:
        _is_cli_syntax = previous


def is_cli_syntax() -> bool:
    return _is_cli_syntax


def format_option(keyword: str, value: object = None) -> str:
    """Return an option as `--group-column none` on the command line, or as `group_column='none'` in Python."""
    if not _is_cli_syntax:
        return f"{keyword}=" if value is None else f"{keyword}={value!r}"
    flag = "--" + keyword.replace("_", "-")
    return flag if value is None or value is True else f"{flag} {value}"


def format_command(name: str) -> str:
    """Return a command as `demur fit` on the command line, or as `demur.fit` in Python."""
    if _is_cli_syntax:
        return f"demur {name}"
    return f"guard.{name}" if name in _GUARD_METHODS else f"demur.{name}"


def format_list(lines: Iterable[str], max_lines: int = 20) -> str:
    """Return `lines` as an indented list to append to a message, truncated after `max_lines`."""
    entries = list(lines)
    remainder = [f"and {len(entries) - max_lines} more"] if len(entries) > max_lines else []
    return "".join(f"\n  {line}" for line in entries[:max_lines] + remainder)


def describe_exception(error: BaseException) -> str:
    """Return the exception's message on one line of at most 400 characters, or its type if it has no message."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def find_closest_match(name: str, choices: Iterable[str]) -> str:
    """Return the choice whose spelling is most similar to `name`."""
    return difflib.get_close_matches(name.lower(), list(choices), n=1, cutoff=0)[0]


def check_choice(subject: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise DemurError(f"{subject} is {value!r}; choose from {', '.join(choices)}")


def check_format_version(subject: object, version: int, max_version: int) -> None:
    if version > max_version:
        raise DemurError(f"{subject} has format {version}, newer than this demur reads ({max_version}); upgrade demur")


def import_optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Import and return an optional dependency, or raise an error that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DemurError(
            f"{purpose} needs the extra '{extra}': run pip install 'demur[{extra}]' "
            f"(in a checkout: pip install '.[{extra}]')"
        ) from error
