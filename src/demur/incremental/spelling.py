"""How closely two class names are spelled."""

import re
import unicodedata
from enum import Enum, auto

from demur.io.records import normalize_name

_SEPARATORS = re.compile(r"[\s_.,/'’‐-―-]")
_PLURAL_SUFFIXES = (("", "s"), ("", "es"), ("y", "ies"), ("us", "i"), ("a", "ae"), ("um", "a"), ("is", "es"))
# The parts in which the classes of one scale differ: grade3 and grade4, type A and type B, HER2+ and HER2-.
_CONTRASTS = re.compile(r"\d+|hypo|hyper|micro|macro|inter|intra|(?<![a-z])(?:[ivx]+|[a-z])(?![a-z])|[+-]$")
_NEGATING_PREFIXES = ("a", "ab", "an", "in", "un")
_MIN_LENGTH_FOR_ONE_EDIT, _MIN_LENGTH_FOR_TWO_EDITS = 3, 5


class NameRelation(Enum):
    """How two names that are spelled nearly alike differ, from the most to the least likely to mean one class."""

    VARIANT = auto()  # in number, separators or accents
    MISSPELLING = auto()  # by one or two edits
    CONTRAST = auto()  # by edits that usually are deliberate


def compare_names(first: str, second: str) -> NameRelation | None:
    """Return how the names differ, or None if they are not spelled nearly alike."""
    texts = [_strip_accents(normalize_name(name)) for name in (first, second)]
    keys = [_SEPARATORS.sub("", text) for text in texts]
    shorter, longer = sorted(keys, key=len)
    if shorter == longer or _is_plural(shorter, longer) or _is_plural(longer, shorter):
        return NameRelation.VARIANT
    max_edit_count = (len(longer) >= _MIN_LENGTH_FOR_ONE_EDIT) + (len(longer) >= _MIN_LENGTH_FOR_TWO_EDITS)
    if len(longer) - len(shorter) > max_edit_count or count_edits(shorter, longer) > max_edit_count:
        return None
    patterns = {_SEPARATORS.sub("", _CONTRASTS.sub("#", text)) for text in texts}
    is_negation = any(longer == prefix + shorter for prefix in _NEGATING_PREFIXES)
    return NameRelation.CONTRAST if len(patterns) == 1 or is_negation else NameRelation.MISSPELLING


def count_edits(first: str, second: str) -> int:
    """Return the optimal string alignment distance: insertions, deletions, substitutions and adjacent swaps."""
    rows = [list(range(len(second) + 1))]
    for i, character in enumerate(first, 1):
        row = [i]
        for j, other in enumerate(second, 1):
            costs = [rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (character != other)]
            if i > 1 and j > 1 and (character, other) == (second[j - 2], first[i - 2]):
                costs.append(rows[-2][j - 2] + 1)
            row.append(min(costs))
        rows = [rows[-1], row]
    return rows[-1][-1]


def _strip_accents(text: str) -> str:
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text))


def _is_plural(singular: str, plural: str) -> bool:
    return any(singular.endswith(old) and singular.removesuffix(old) + new == plural for old, new in _PLURAL_SUFFIXES)
