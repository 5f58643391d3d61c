"""Hashes of parts of a guard, which show whether two guards can share stored features or stored scores."""

from collections.abc import Collection, Mapping
from typing import Any

from demur.decision.records import PRIMARY_DETECTOR
from demur.serialization.container import StoredFile
from demur.serialization.guard_state import GuardState
from demur.serialization.schema import compute_guard_id, encode_preprocessing
from demur.stored_keys import HEAD_SECTIONS


def compute_extractor_id(state: GuardState) -> str:
    """Return a hash of all that determines an image's features: preprocessing, weights and the int8 graph."""
    extractor = state.classifier.extractor
    settings = {"extractor": extractor.kind, "preprocessing": encode_preprocessing(extractor.preprocessing)}
    return _hash_sections(state, ["model", "int8"], settings | extractor.get_settings())


def compute_detector_id(state: GuardState) -> str:
    """Return a hash of the primary detector and, if they compute the logits, of the classifier heads."""
    name = list(state.detectors)[PRIMARY_DETECTOR]
    heads = HEAD_SECTIONS.values() if state.classifier.model_spec.has_cosine_classifier else ()
    return _hash_sections(state, [f"detector {name}", *heads], {"detector": name})


def compute_scorer_id(state: GuardState, with_exemplars: bool = True) -> str:
    """Return a hash of all between the features and the score: heads, primary detector and any exemplar scorer."""
    sections = [*HEAD_SECTIONS.values(), *(["watchlist"] if with_exemplars else [])]
    return _hash_sections(state, sections, {"detector": compute_detector_id(state)})


def _hash_sections(state: GuardState, names: Collection[str], settings: Mapping[str, Any]) -> str:
    sections = {name: tensors for name, tensors in state.to_stored().sections.items() if name in names}
    return compute_guard_id(StoredFile(dict(settings), sections))
