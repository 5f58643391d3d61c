"""Migrations from earlier formats of guard and exported ONNX files. Every key in this module is a stored key."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from demur.options import FilePath
from demur.serialization.container import StoredFile
from demur.serialization.migrations.tensor_names import check_guard_tensor_names
from demur.serialization.schema import GUARD_FILE, compute_guard_id

_FORMAT_2_DEFAULTS: dict[str, dict[str, Any]] = {
    "preprocessing": {
        "crop_from": None,
        "grey": False,
        "draft_jpeg": True,
        "unmatched": "",
        "form": "picture",
        "crop_rounds_down": False,
    },
    "architecture": {"aux_heads": True, "transform_input": None, "patch_size": None, "config": None, "origin": ""},
    "layout": {"output": None},
}


def read_guard_file(path: FilePath) -> StoredFile:
    """Return a guard file of any released format in the current layout. Its metadata keeps the file's `format`."""
    stored = GUARD_FILE.read(path)
    if stored.metadata["format"] == 1:
        stored = _migrate_guard(stored)
    if stored.metadata["format"] < GUARD_FILE.header_checksum_version:
        check_guard_tensor_names(path, stored)
    return stored


def _migrate_guard(old: StoredFile) -> StoredFile:
    """Return a format-1 guard with unchanged decisions: its rate counts images, and it has no pixel check."""
    sections = dict(old.sections)
    # Format 1 stored the LDA inside the cosine classifier or, where there was none, inside fusion.
    for section in sections.keys() & {"probe", "detector fusion"}:
        lda_tensors, sections[section] = _split_by_prefix(sections[section], "discriminant.")
        if lda_tensors:
            sections["discriminant"] = lda_tensors
    if fusion := sections.get("detector fusion"):
        sections["detector fusion"] = {key.replace("looks.", "appearances."): value for key, value in fusion.items()}
    groups = sections.pop("groups")
    for precision_key, scores in sections.pop("scores").items():
        sections[f"calibration {precision_key}"] = {"scores": scores, "independent": np.arange(len(scores)), **groups}
    is_user_model = old.metadata["history"]["command"] == "fit" and "probe" not in sections
    metadata: dict[str, Any] = old.metadata | {
        **{key: defaults | old.metadata[key] for key, defaults in _FORMAT_2_DEFAULTS.items()},
        "calibration": old.metadata["calibration"] | {"independent": old.metadata["calibration"]["image"]},
        "extractor": "network",
        "numbered_labels": is_user_model and not any(map(str.isdecimal, old.metadata["classes"])),
        "max_error": 1.0,
        "per_class": False,
        "learned_classes": 0,
        "watched": [],
    }
    return StoredFile(metadata | {"id": compute_guard_id(StoredFile(metadata, sections))}, sections)


def _split_by_prefix(tensors: Mapping[str, Any], prefix: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the tensors under `prefix`, with the prefix removed, and the remaining tensors."""
    matching = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    return matching, {key: tensor for key, tensor in tensors.items() if not key.startswith(prefix)}


def migrate_exported_metadata(metadata: Mapping[str, Any], id_scores: np.ndarray) -> dict[str, Any]:
    """Return format-2 metadata for an exported file of format 1, which holds only (N,) independent `id_scores`."""
    groups = dict.fromkeys(("file", "series", "patient"), range(len(id_scores)))
    entry = {
        "format": 1,
        "classes": {"names": metadata["classes"]},
        "detector": "exported",
        "reasons": ["unlike the known images"],
        "calibration": {"scores": id_scores.reshape(-1, 1), **groups},
    }
    preprocessing = _FORMAT_2_DEFAULTS["preprocessing"] | metadata["preprocessing"]
    return {**metadata, "id": "of format 1", "preprocessing": preprocessing, "demur": entry}
