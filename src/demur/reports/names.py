"""The names under which a report shows image files."""

from collections.abc import Iterable
from itertools import takewhile
from pathlib import PurePath

_MIN_PART_COUNT = 2  # the file and its directory, which is often its class


def shorten_paths(paths: Iterable[str]) -> dict[str, str]:
    """Return a distinct name for each path: the path without the leading directories that all `paths` share."""
    parts_by_path = {path: PurePath(path).parts for path in set(paths)}
    levels = zip(*(parts[:-_MIN_PART_COUNT] for parts in parts_by_path.values()), strict=False)
    shared_count = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {path: PurePath(*parts[shared_count:]).as_posix() for path, parts in parts_by_path.items()}
