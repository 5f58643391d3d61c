"""Validation of tensor names in guard formats 1 and 2 and memory format 1, whose checksums do not cover them."""

from collections.abc import Collection, Mapping
from typing import Any

from demur.errors import DemurError
from demur.options import FilePath
from demur.serialization.container import StoredFile
from demur.stored_keys import BUFFERS, CALIBRATION_TABLE, FEATURE_SAMPLE, LIST_INDEX, MEMORY_SAMPLES, MOMENTS


def check_guard_tensor_names(path: FilePath, stored: StoredFile) -> None:
    """Raise DemurError for a name that no guard has. The model's names are checked when its weights are loaded."""
    valid_keys: dict[str, Collection[str]] = {section: keys.values() for section, keys in BUFFERS.items()}
    valid_keys |= {f"calibration {key}": CALIBRATION_TABLE for key in stored.metadata["calibration"]["arithmetic"]}
    valid_keys |= {"int8": ["graph"], "judge": ["graph", "reasons"]}
    unmapped = {"model", *(f"detector {name}" for name in stored.metadata["detectors"])} - valid_keys.keys()
    _check_names(path, {name: keys for name, keys in stored.sections.items() if name not in unmapped}, valid_keys)


def check_memory_tensor_names(path: FilePath, sections: Mapping[str, Mapping[str, Any]]) -> None:
    """Raise DemurError for a name that no memory has."""
    valid_keys: dict[str, Collection[str]] = dict.fromkeys(MEMORY_SAMPLES.values(), FEATURE_SAMPLE.values())
    _check_names(path, sections, valid_keys | {"moments": MOMENTS.values(), "scores": ["examples"]})


def _check_names(
    path: FilePath, sections: Mapping[str, Collection[str]], valid_keys: Mapping[str, Collection[str]]
) -> None:
    for section, keys in sections.items():
        for key in keys:
            if LIST_INDEX.sub("*", key) not in valid_keys.get(section, ()):
                raise DemurError(f"{path} is damaged: it has the unknown tensor '{section}/{key}'")
