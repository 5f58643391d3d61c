"""A guard's fitted modules and calibration, to and from its file. The file holds no file name and no DICOM tag."""

import json
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from demur.decision.calibration_table import CalibrationTable
from demur.decision.criteria import PolicySettings
from demur.decision.policy import Policy
from demur.detectors.base import Detector
from demur.detectors.detector_set import DetectorSet
from demur.detectors.exemplars import ExemplarScorer
from demur.detectors.outliers import PixelCheck
from demur.detectors.registry import DETECTORS
from demur.errors import DemurError
from demur.models.classifier import Classifier, ClassifierHeads, ModelSpec
from demur.models.extractor import StoredModel
from demur.models.heads import CosineClassifier, LogisticHead, ShrinkageLDA
from demur.models.registry import get_source
from demur.options import FilePath
from demur.serialization.container import StoredFile
from demur.serialization.migrations.exemplars_v2 import ExemplarScorerV2
from demur.serialization.migrations.fusion_v1 import FusionV1
from demur.serialization.schema import (
    GUARD_FORMAT_VERSION,
    DecisionConfig,
    compute_guard_id,
    count_calibration_units,
    encode_int8_graph,
    encode_preprocessing,
    get_int8_graph,
    parse_metadata,
    wrap_validation_errors,
)
from demur.stats.modules import FittedModule
from demur.stored_keys import BUFFERS, CALIBRATION_TABLE, HEAD_SECTIONS, decode_keys, encode_keys

type TensorSections = dict[str, dict[str, Tensor]]


@dataclass(frozen=True, eq=False)
class GuardState:
    """All that a guard file holds. Construction fails if the calibration cannot support the settings.

    `calibration` has one table per precision key, since precision shifts scores. `history` records how it was made.
    """

    classifier: Classifier
    detectors: Mapping[str, Detector]
    pixel_check: PixelCheck | None
    calibration: dict[str, CalibrationTable]
    settings: PolicySettings
    precision: str
    history: Mapping[str, Any]
    exemplar_scorer: ExemplarScorer | None = None
    stored_id: InitVar[str | None] = None
    id: str = field(init=False, default="")

    def __post_init__(self, stored_id: str | None) -> None:
        for table in self.calibration.values():
            Policy(table, self.classifier.classes, self.settings)
        object.__setattr__(self, "id", stored_id or compute_guard_id(self.to_stored()))

    @property
    def detector_set(self) -> DetectorSet:
        return DetectorSet(self.classifier.model_spec, self.classifier.heads, self.detectors, self.exemplar_scorer)

    def to_metadata(self) -> dict[str, Any]:
        """Return a new copy of the file's JSON, as plain lists and dictionaries."""
        classes, extractor = self.classifier.classes, self.classifier.extractor
        metadata = {
            "format": GUARD_FORMAT_VERSION,
            "id": self.id,
            "classes": classes.names,
            "numbered_labels": classes.has_numbered_labels,
            "multi_label": classes.multi_label,
            "learned_classes": classes.learned_count,
            "watched": self.exemplar_scorer.group_names if self.exemplar_scorer else (),
            "extractor": extractor.kind,
            **extractor.get_settings(),
            "preprocessing": encode_preprocessing(extractor.preprocessing),
            "detectors": list(self.detectors),
            **self.settings.to_metadata(classes),
            "precision": self.precision,
            "calibration": count_calibration_units(self.calibration),
            "history": self.history,
        }
        return dict(json.loads(json.dumps(metadata)))

    def to_stored(self) -> StoredFile:
        """Return the metadata and all tensors under their stored keys."""
        extractor = self.classifier.extractor
        modules: dict[str, nn.Module | None] = {"pixel check": self.pixel_check, "watchlist": self.exemplar_scorer}
        modules |= {HEAD_SECTIONS[name]: head for name, head in self.classifier.heads.named_children()}
        modules |= {f"detector {name}": detector for name, detector in self.detectors.items()}
        sections: dict[str, dict[str, Any]] = {"model": extractor.get_tensors()}
        for name, module in modules.items():
            if module is not None:
                buffers = module.state_dict()
                sections[name] = encode_keys(buffers, BUFFERS[name]) if name in BUFFERS else buffers
        for key, table in self.calibration.items():
            sections[f"calibration {key}"] = encode_keys(table.to_columns(), CALIBRATION_TABLE)
        return StoredFile(self.to_metadata(), sections | encode_int8_graph(extractor.int8_graph))


def to_tensor_sections(sections: Mapping[str, Mapping[str, np.ndarray]]) -> TensorSections:
    """Return the same sections as tensors that share the arrays' memory."""
    return {name: {key: torch.from_numpy(array) for key, array in arrays.items()} for name, arrays in sections.items()}


def restore_state(stored: StoredFile, path: FilePath, model: Any) -> GuardState:
    """Return the state that `stored` holds. `model` is the user's own architecture, which a file cannot hold."""
    metadata, sections = parse_metadata(stored, path), to_tensor_sections(stored.sections)
    sections |= {name: decode_keys(sections[name], BUFFERS[name]) for name in sections.keys() & BUFFERS.keys()}
    config = DecisionConfig.from_stored(metadata, stored)

    def restore_module[M: FittedModule](section: str, module: M) -> M | None:
        return module.restore_buffers(sections[section]) if section in sections else None

    model_settings, weights = metadata.model_extra or {}, sections.get("model", {})
    stored_model = StoredModel(str(path), metadata.preprocessing, model_settings, weights, get_int8_graph(stored))
    with wrap_validation_errors(path):
        extractor = get_source(metadata.extractor).restore(stored_model, model)
    heads = ClassifierHeads(
        restore_module(HEAD_SECTIONS["lda"], ShrinkageLDA()),
        restore_module(HEAD_SECTIONS["cosine_classifier"], CosineClassifier()),
        restore_module(HEAD_SECTIONS["logistic_head"], LogisticHead()),
    )
    classifier, detectors = Classifier(extractor, heads, config.classes), {}
    for name in metadata.detectors:
        if name not in DETECTORS:
            raise DemurError(f"{path} uses the detector {name!r}, which this demur lacks; upgrade demur")
        detectors[name] = restore_detector(name, classifier.model_spec, sections.get(f"detector {name}", {}))
    scorer_type = ExemplarScorer if "score_knots" in sections.get("watchlist", {}) else ExemplarScorerV2
    return GuardState(
        classifier,
        detectors,
        restore_module("pixel check", PixelCheck()),
        dict(config.calibration),
        config.settings,
        metadata.precision,
        metadata.history,
        restore_module("watchlist", scorer_type(metadata.watched)),
        metadata.id,
    )


def restore_detector(name: str, model_spec: ModelSpec, buffers: Mapping[str, Tensor]) -> Detector:
    """Return the detector `name` with its stored buffers. A `fusion` that was fitted in format 1 keeps its formula."""
    detector_type = FusionV1 if name == "fusion" and "foreground_weight" in buffers else DETECTORS[name]
    return detector_type(model_spec).restore_buffers(buffers)
