"""The in-distribution classes, and the mapping from labels to class indices."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from demur import stored_keys
from demur.errors import DemurError, format_option
from demur.io.records import Item, Label, get_label_names, normalize_name
from demur.utils.console import logger

NO_SINGLE_CLASS = -1
FINDING_SEPARATOR = "|"
NO_FINDING = "No Finding"
"""The name of the empty set of findings, wherever an empty string would be ambiguous."""
_NO_FINDING_NAMES = ("no finding", "no findings", "no_finding", "nofinding")


@dataclass(frozen=True)
class Classes:
    """Class `names` in logit order. Labels match them regardless of case and padding.

    With `has_numbered_labels`, the labels 0, 1, 2… index the names. With `multi_label`, the classes are independent
    findings. The last `learned_count` classes were added by `learn`, and may have no calibration images.
    """

    names: tuple[str, ...]
    has_numbered_labels: bool = False
    multi_label: bool = False
    learned_count: int = 0

    __pydantic_config__ = stored_keys.CLASSES

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        return ", ".join(self.names)

    @classmethod
    def from_labels(cls, labels: Iterable[Label]) -> "Classes":
        """Return the sorted classes in `labels`, each named by its most frequent spelling."""
        label_counts = Counter(labels)
        spellings: dict[str, Counter[str]] = defaultdict(Counter)
        for label, count in label_counts.items():
            for name in get_label_names(label):
                spellings[normalize_name(name)][name.strip()] += count
        names = []
        for counts in spellings.values():
            names.append(max(sorted(counts), key=counts.__getitem__))
            if len(counts) > 1:
                logger.warning("Merged the labels %s into one class, %r", " and ".join(map(repr, counts)), names[-1])
        ordered = sorted(names, key=int) if all(map(str.isdecimal, names)) else sorted(names)
        return cls(tuple(ordered), multi_label=any(isinstance(label, tuple) for label in label_counts))

    def match_model_outputs(self, output_names: Sequence[str]) -> "Classes":
        """Return the classes of a model with `output_names`, checking that they cover these classes of its data."""
        is_indexed = self.has_only_indices_below(len(output_names)) and not set(self.names) <= set(output_names)
        outputs = Classes(
            tuple(output_names), is_indexed or not any(map(str.isdecimal, output_names)), self.multi_label
        )
        if unmatched := [name for name in self.names if outputs.get_index(name) is None]:
            raise DemurError(
                f"the data has the class {unmatched[0]!r}, which is not among the model's ({outputs}): "
                f"set {format_option('classes')}, or exclude it with {format_option('hold_out')}"
            )
        return outputs

    def drop_no_finding(self) -> "Classes":
        return replace(self, names=tuple(name for name in self.names if not _is_no_finding(name)))

    @cached_property
    def findings(self) -> tuple[str, ...]:
        """A multi-label model's classes, without `No Finding` and the negative class of a single logit."""
        if not self.multi_label:
            return ()
        is_single_logit = len(self) == 2 and self.names[0] == f"not {self.names[1]}"
        return self.names[1:] if is_single_logit else self.drop_no_finding().names

    def has_only_indices_below(self, count: int) -> bool:
        return all(name.isdecimal() and int(name) < count for name in self.names)

    @property
    def dataset_class_names(self) -> list[str] | None:
        """The names for the integer labels of a Dataset that declares none, or None if the integers are the names."""
        return list(self.names) if self.has_numbered_labels or not all(map(str.isdecimal, self.names)) else None

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        indices = {normalize_name(_escape_finding(name)): self.names.index(name) for name in self.findings}
        indices |= {normalize_name(name): index for index, name in enumerate(self.names)}
        return indices | ({str(index): index for index in range(len(self))} if self.has_numbered_labels else {})

    def get_index(self, name: str) -> int | None:
        return self._index_by_name.get(normalize_name(name))

    def contains_label(self, label: Label) -> bool:
        """Return whether every name in `label` is a class. In multi-label data, `No Finding` needs no class."""
        names = [name for name in get_label_names(label) if not (self.multi_label and _is_no_finding(name))]
        return all(self.get_index(name) is not None for name in names)

    def resolve_label(self, label: Label) -> list[str]:
        """Return the canonical names of the classes in `label`, omitting any that are not known."""
        return [self.names[index] for name in get_label_names(label) if (index := self.get_index(name)) is not None]

    def resolve_findings(self, label: Label) -> list[str]:
        """Return the `findings` in `label`, in logit order."""
        names = set(self.resolve_label(label))
        return [name for name in self.findings if name in names]

    def format_label(self, label: Label) -> str:
        """Return the known classes in `label` as the column `label` has them, so that equal labels compare equal."""
        names = map(_escape_finding, self.resolve_findings(label)) if self.multi_label else self.resolve_label(label)
        return FINDING_SEPARATOR.join(names)

    def interpret_label(self, label: Label) -> Label:
        """Return `label` with `|` read as these classes require: as a separator of findings, or as part of a name."""
        text = join_findings(label)
        if self._has_separator_in_name and self.get_index(text) is not None:
            return text
        return split_findings(text) if self.multi_label and FINDING_SEPARATOR in text else label

    @cached_property
    def _has_separator_in_name(self) -> bool:
        return any(FINDING_SEPARATOR in name for name in self.names)

    def interpret_items(self, items: Iterable[Item]) -> Iterable[Item]:
        """Return labelled `items` after `interpret_label`, as a list if they are one. For a multi-label model, a table
        row with an empty label or with no positive indicator has no finding, and is not unlabelled."""
        if not (self.multi_label or self._has_separator_in_name):
            return items
        interpreted = (
            replace(item, label=() if self.multi_label and _is_empty_row(item) else self.interpret_label(item.label))
            for item in items
        )
        return list(interpreted) if isinstance(items, list) else interpreted

    def encode(self, labels: Sequence[Label]) -> np.ndarray:
        """Return the (N,) class indices, with `NO_SINGLE_CLASS` for a missing, unknown or multi-label entry."""
        indices = {label: self.get_index(label) if isinstance(label, str) else None for label in set(labels)}
        return np.array([NO_SINGLE_CLASS if indices[label] is None else indices[label] for label in labels], np.int64)

    def encode_findings(self, labels: Sequence[Label]) -> np.ndarray:
        """Return the (N, findings) mask of the `findings` in each label."""
        rows = {label: np.isin(self.findings, self.resolve_label(label)) for label in set(labels)}
        return np.array([rows[label] for label in labels], bool).reshape(len(labels), len(self.findings))


def join_findings(label: Label) -> str:
    """Return the names in `label`, separated by `|`, or "" if it has none."""
    return FINDING_SEPARATOR.join(get_label_names(label))


def split_findings(text: str) -> tuple[str, ...]:
    """Return the names that `|` separates in `text`."""
    return tuple(filter(None, map(str.strip, text.split(FINDING_SEPARATOR))))


def _escape_finding(name: str) -> str:
    """Return `name` with `/` for `|`. `fit` rejects such a finding, but a guard of format 1 or 2 may have one."""
    return name.replace(FINDING_SEPARATOR, "/")


def _is_empty_row(item: Item) -> bool:
    return item.label is None and bool(item.columns)


def _is_no_finding(name: str) -> bool:
    return normalize_name(name) in _NO_FINDING_NAMES
