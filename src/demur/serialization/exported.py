"""An exported ONNX file, format 3: its checksum, and the metadata from which demur reproduces the guard's decisions."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from demur.data.classes import Classes
from demur.decision.calibration_table import CalibrationTable
from demur.decision.criteria import PolicySettings
from demur.decision.policy import Policy
from demur.errors import DemurError, check_format_version, describe_exception, format_command
from demur.io.preprocessing import Preprocessing
from demur.options import FilePath, build_options
from demur.serialization.migrations import migrate_exported_metadata
from demur.serialization.schema import DecisionConfig, decode_preprocessing
from demur.stored_keys import CALIBRATION_TABLE, GRAPH_VALUES, decode_keys, encode_keys
from demur.utils.onnx_runtime import add_graph_outputs

EXPORT_FORMAT_VERSION = 3
INTERNAL_OUTPUTS = ("reason", "foreign")
"""The stored names of two values in the graph. They are not graph outputs, because clients take those by position."""

_METADATA_KEY, _CHECKSUM_KEY = "demur", "crc32"
_GUARD_KEYS = ("id", "classes", "false_alarm", "max_error", "per_class", "preprocessing")
_FIRST_CHECKSUM_VERSION = 3
_FLOAT_COLUMNS = ("scores", "probabilities")


class GraphDescription(NamedTuple):
    """What demur must know about an exported graph. The defaults are those of formats 1 and 2.

    Attributes:
        reasons: The strings that the graph's value `reason` indexes.
        precision: The extractor's precision, `fp32` or `int8`, which is also that of the calibration table.
        extractor_id: A hash of all that determines the features.
        feature_names: The values from which the rest of the graph computes its outputs.
    """

    detector: str
    reasons: tuple[str, ...]
    precision: str = "fp32"
    extractor_id: str | None = None
    feature_names: tuple[str, ...] = ()


class ExportedFile(NamedTuple):
    """A parsed exported file. `graph` also has the `INTERNAL_OUTPUTS` as outputs, unless it is of format 1."""

    graph: bytes
    config: DecisionConfig
    preprocessing: Preprocessing
    description: GraphDescription


def encode_exported_file(
    model: Any, guard_metadata: Mapping[str, Any], policy: Policy, description: GraphDescription
) -> bytes:
    """Return the file of an `onnx.ModelProto`, with the metadata that clients and demur read, and a checksum."""
    metadata = {key: guard_metadata[key] for key in _GUARD_KEYS}
    if policy.classes.multi_label:
        metadata["finding_thresholds"] = policy.labeler.thresholds
    columns = encode_keys(policy.table.to_columns() | {"scores": policy.id_scores[:, None]}, CALIBRATION_TABLE)
    metadata[_METADATA_KEY] = {
        "format": EXPORT_FORMAT_VERSION,
        "classes": TypeAdapter(Classes).dump_python(policy.classes, by_alias=True),
        "detector": description.detector,
        "reasons": description.reasons,
        "precision": description.precision,
        "extractor_id": description.extractor_id,
        "features": [GRAPH_VALUES.get(name, name) for name in description.feature_names],
        "calibration": {name: column.tolist() for name, column in columns.items()},
    }
    content = bytes(model.SerializeToString()) + _encode_metadata(metadata)
    return content + _encode_checksum(content)


def _encode_metadata(metadata: Mapping[str, Any]) -> bytes:
    """Return bytes that add these entries, as JSON, to the serialized model that they are appended to."""
    import onnx

    entries = [onnx.StringStringEntryProto(key=key, value=json.dumps(value)) for key, value in metadata.items()]
    return bytes(onnx.ModelProto(metadata_props=entries).SerializeToString())


def _encode_checksum(content: bytes | memoryview) -> bytes:
    """Return the file's last metadata entry, of constant length: the CRC-32 of `content`, all the bytes before it."""
    return _encode_metadata({_CHECKSUM_KEY: f"{zlib.crc32(content):08x}"})


def read_exported_file(path: FilePath) -> ExportedFile:
    """Return the graph and the decision settings of an exported file of any released format."""
    if not Path(path).is_file():
        raise DemurError(f"there is no file {path}")
    return parse_exported_file(Path(path).read_bytes(), path)


def parse_exported_file(content: bytes, path: FilePath) -> ExportedFile:
    """Return the same from the file's `content`. `path` is for error messages."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model, graph = onnx.load_from_string(content), content
        metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
        if _METADATA_KEY in metadata:
            graph = add_graph_outputs(content, INTERNAL_OUTPUTS)
        else:
            id_scores = {tensor.name: tensor for tensor in model.graph.initializer}["reference"]
            metadata = migrate_exported_metadata(metadata, onnx.numpy_helper.to_array(id_scores))
        version = metadata[_METADATA_KEY]["format"]
        check_format_version(path, version, EXPORT_FORMAT_VERSION)
        if version >= _FIRST_CHECKSUM_VERSION or _CHECKSUM_KEY in metadata:
            checked_bytes = memoryview(content)[: -len(_encode_checksum(b""))]
            if not content.endswith(_encode_checksum(checked_bytes)):
                raise DemurError(f"{path} is damaged, or was edited after export: its checksum does not match")
        description, preprocessing = _parse_description(metadata), decode_preprocessing(metadata["preprocessing"])
        return ExportedFile(graph, _parse_config(metadata, description), preprocessing, description)
    except DemurError:
        raise
    except (DecodeError, KeyError, ValueError, TypeError) as error:
        raise DemurError(
            f"{path} was not written by {format_command('export')}, or it is truncated ({describe_exception(error)})"
        ) from error


def _parse_description(metadata: Mapping[str, Any]) -> GraphDescription:
    entry, names = metadata[_METADATA_KEY], {stored_name: name for name, stored_name in GRAPH_VALUES.items()}
    optional = {key: entry[key] for key in ("precision", "extractor_id") if key in entry}
    feature_names = tuple(names.get(name, name) for name in entry.get("features", ()))
    return GraphDescription(entry["detector"], tuple(entry["reasons"]), **optional, feature_names=feature_names)


def _parse_config(metadata: Mapping[str, Any], description: GraphDescription) -> DecisionConfig:
    entry = metadata[_METADATA_KEY]
    columns = {
        name: np.array(column, np.float32 if name in _FLOAT_COLUMNS else int)
        for name, column in decode_keys(entry["calibration"], CALIBRATION_TABLE).items()
    }
    classes, settings = TypeAdapter(Classes).validate_python(entry["classes"]), build_options(PolicySettings, metadata)
    tables = {description.precision: CalibrationTable(**columns)}
    return DecisionConfig(metadata["id"], classes, [description.detector], tables, settings)
