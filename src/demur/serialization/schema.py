"""Guard format 3, as far as it needs no torch: metadata, graphs, decision settings and the guard's id.

docs/architecture.md lists the tensors.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter, ValidationError

from demur.data.classes import Classes
from demur.data.patients import count_patients
from demur.decision.calibration_table import AGGREGATION_UNITS, CalibrationTable
from demur.decision.criteria import PolicySettings
from demur.decision.policy import Policy
from demur.errors import DemurError
from demur.io.preprocessing import Preprocessing
from demur.options import FilePath, build_options
from demur.serialization.container import ContainerFormat, StoredFile, get_raw_bytes
from demur.stored_keys import CALIBRATION_TABLE, INPUT_FORMS, decode_keys

GUARD_FORMAT_VERSION = 3
GUARD_FILE = ContainerFormat("guard", "demur", GUARD_FORMAT_VERSION, header_checksum_version=3)
_ID_LENGTH = 12
_KEYS_OUTSIDE_ID = ("format", "id", "history")
_PREPROCESSING_ADAPTER = TypeAdapter(Preprocessing)


def encode_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return `preprocessing` as guard files and exported ONNX files hold it."""
    stored: dict[str, Any] = _PREPROCESSING_ADAPTER.dump_python(preprocessing, by_alias=True, warnings=False)
    return stored | {"form": INPUT_FORMS[preprocessing.form]}


def decode_preprocessing(stored: Mapping[str, Any]) -> Preprocessing:
    """Return the validated inverse of `encode_preprocessing`."""
    forms = {stored_form: form for form, stored_form in INPUT_FORMS.items()}
    return _PREPROCESSING_ADAPTER.validate_python({**stored, "form": forms.get(stored.get("form", "picture"))})


class GuardMetadata(BaseModel):
    """A guard file's JSON, under its stored keys. Any other key belongs to the extractor, which rejects those that it
    does not define, so a setting from a later release is never ignored."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Any]

    format: int
    id: str
    classes: tuple[str, ...]
    numbered_labels: bool
    multi_label: bool
    learned_classes: int
    watched: tuple[str, ...]  # the label of each cluster of exemplars
    extractor: str
    preprocessing: Annotated[Preprocessing, BeforeValidator(decode_preprocessing)]
    detectors: tuple[str, ...]
    false_alarm: float
    max_error: float = 1.0
    per_class: bool = False
    finding_thresholds: dict[str, float] | None = None
    precision: str
    calibration: dict[str, Any]
    history: dict[str, Any]


def parse_metadata(stored: StoredFile, path: FilePath) -> GuardMetadata:
    with wrap_validation_errors(path):
        return GuardMetadata(**stored.metadata)


@contextmanager
def wrap_validation_errors(path: FilePath) -> Iterator[None]:
    """Convert pydantic's error to a DemurError that names the file and the key."""
    try:
        yield
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise DemurError(f"{path} has a setting that this demur cannot read ({key}); upgrade demur") from error


def get_int8_graph(stored: StoredFile) -> bytes | None:
    return stored.sections["int8"]["graph"].tobytes() if "int8" in stored.sections else None


def encode_int8_graph(graph: bytes | None) -> dict[str, dict[str, Any]]:
    """Return the section that holds the extractor's int8 graph, or no section."""
    return {"int8": {"graph": np.frombuffer(graph, np.uint8)}} if graph else {}


class ScoringGraph(NamedTuple):
    """The ONNX graph from the extractor's features to the outputs, and the reasons that it indexes.

    `save` derives it from the rest of the guard, so it is not part of the id.
    """

    graph: bytes
    reasons: tuple[str, ...]

    @classmethod
    def from_stored(cls, stored: StoredFile) -> Self | None:
        section = stored.sections.get("judge")
        return cls(section["graph"].tobytes(), tuple(json.loads(section["reasons"].tobytes()))) if section else None

    def add_to(self, stored: StoredFile) -> StoredFile:
        contents = {"graph": self.graph, "reasons": json.dumps(self.reasons).encode()}
        section = {key: np.frombuffer(content, np.uint8) for key, content in contents.items()}
        return StoredFile(stored.metadata, stored.sections | {"judge": section})


@dataclass(frozen=True, eq=False)
class DecisionConfig:
    """All that turns scores into decisions. `calibration` holds one table per precision key."""

    guard_id: str
    classes: Classes
    detectors: Sequence[str]
    calibration: Mapping[str, CalibrationTable]
    settings: PolicySettings
    _policies: dict[tuple[str, PolicySettings, str, bool], Policy] = field(default_factory=dict, init=False)

    @classmethod
    def from_stored(cls, metadata: GuardMetadata, stored: StoredFile) -> Self:
        classes = Classes(metadata.classes, metadata.numbered_labels, metadata.multi_label, metadata.learned_classes)
        tables = {
            key: CalibrationTable(**decode_keys(stored.sections[f"calibration {key}"], CALIBRATION_TABLE))
            for key in metadata.calibration["arithmetic"]
        }
        return cls(metadata.id, classes, metadata.detectors, tables, build_options(PolicySettings, vars(metadata)))

    def get_policy(
        self, precision_key: str, settings: PolicySettings, per: str = "image", candidates: bool = False
    ) -> Policy:
        """Return the cached policy for these options."""
        key = precision_key, settings, per, candidates
        if key not in self._policies:
            table = self.calibration[precision_key]
            self._policies[key] = Policy(table, self.classes, settings, per, with_candidates=candidates)
        return self._policies[key]


def count_calibration_units(tables: dict[str, CalibrationTable]) -> dict[str, Any]:
    """Return the precision keys, and the counts of images, files, series, patients and independent groups."""
    table = next(iter(tables.values()))
    counts = {unit: table.count_groups(unit) for unit in (*AGGREGATION_UNITS, "patient")}
    return {"arithmetic": list(tables), **counts, "independent": count_patients(table.independent_groups)}


def compute_guard_id(stored: StoredFile) -> str:
    """Return a hash of all that affects decisions: weights, fitted statistics, calibration tables and settings."""
    settings = {key: value for key, value in stored.metadata.items() if key not in _KEYS_OUTSIDE_ID}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for key, tensor in sorted(stored.flatten_tensors().items()):
        digest.update(key.encode())
        digest.update(get_raw_bytes(tensor))
    return digest.hexdigest()[:_ID_LENGTH]
