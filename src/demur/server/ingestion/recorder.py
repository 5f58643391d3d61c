"""Turns scored frames into cases. Frames are first stored under their aggregation unit: an image, file or series."""

import hashlib
import json
import random
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from demur.cases.repository import SERIES_UNIT_PREFIX, CaseRepository, StoredFrame, StoredImage
from demur.decision.aggregation import describe_missing_slices
from demur.decision.records import Decision, FrameOrigin, ScoredFrame
from demur.inference.job import ScoringJob
from demur.inference.journal import decode_frame, encode_frame
from demur.inference.predictor import Predictor
from demur.io.records import Frame, Item
from demur.reports.rendering import encode_image
from demur.saliency import render_saliency_map

_DEVICE_TAGS = ("Manufacturer", "ManufacturerModelName", "StationName")
REQUIRED_TAGS = (*_DEVICE_TAGS, "PatientName")
_OTHER_GUARD_REASON = "some of its slices were scored by another guard; send the whole series again"
_SKETCH_SIZE, _SKETCH_DTYPE = 512, "<f2"

type FrameEntry = tuple[StoredFrame, StoredImage | None]


class FrameMetadata(NamedTuple):
    """A frame's values for the columns of these names in the table `cases`. `patient` is a hash."""

    study: str
    series: str
    device: str
    patient: str


@dataclass(frozen=True)
class CaseRecorder:
    """Stores frames and decides their units. `sample_rate` is the fraction of accepted cases queued for review."""

    repository: CaseRepository
    predictor: Predictor
    sample_rate: float
    _decision_lock = threading.RLock()

    def create_entry(
        self, job: ScoringJob, frame: Frame, scored: ScoredFrame, digest: str, file_key: str, scope: str = ""
    ) -> FrameEntry:
        """Return the records of a frame whose file has `digest`. Slices join a series only within one `scope`."""
        keys, tags = scored.origin.group_keys, frame.tags
        unit = f"{file_key} {frame.index}" if job.policy.per == "image" else file_key
        if job.policy.per == "series" and keys.series_uid:
            unit = f"{scope}{SERIES_UNIT_PREFIX}{keys.series_uid}"
        patient_hash = hashlib.sha256(ascii(keys.patient_id or keys.study_uid or digest).encode()).hexdigest()
        device = " ".join(dict.fromkeys(filter(None, (str(tags.get(name, "")).strip() for name in _DEVICE_TAGS))))
        metadata = json.dumps(FrameMetadata(keys.study_uid, keys.series_uid or "", device, patient_hash))
        stored = StoredFrame(unit, get_scorer_key(job), digest, metadata, encode_frame(scored, True))
        if frame.pixels is None:
            return stored, None
        name = ", ".join(filter(None, (str(tags.get("PatientName", "")).replace("^", " "), keys.patient_id)))
        features = scored.prediction.pooled_features if scored.prediction else None
        embedding = None if features is None else self.predictor.compute_embedding(features)
        return stored, StoredImage.from_pixels(
            name, None if embedding is None else _encode_sketch(embedding), frame.pixels
        )

    def record_request(
        self,
        job: ScoringJob,
        uploads: Sequence[Item],
        frames: Iterable[tuple[Frame, ScoredFrame]],
        case_ids: dict[FrameOrigin, int],
    ) -> Iterator[tuple[Frame, ScoredFrame]]:
        """Yield the `frames` of one request's uploads. After the last, decide their units and fill `case_ids`."""
        request_id, entries = secrets.token_hex(), {}
        digests = [hashlib.sha256(upload.source).hexdigest() for upload in uploads]
        for frame, scored in frames:
            digest, file_key = digests[frame.position], f"{request_id} {frame.position}"
            entries[scored.origin] = self.create_entry(job, frame, scored, digest, file_key, request_id)
            yield frame, scored
        units = {origin: stored.unit for origin, (stored, _) in entries.items()}
        with self._decision_lock:  # otherwise the worker, which may have another `per`, could decide them first
            self.repository.add_frames(entries.values(), file_keys=())
            case_id_by_unit = {unit: self.decide_unit(job, unit) for unit in dict.fromkeys(units.values())}
        case_ids.update((origin, case_id_by_unit[unit]) for origin, unit in units.items())

    def is_complete(self, unit: str) -> bool:
        """Return whether `unit` expects no more frames: it is not a series, or has all the slices its tags state."""
        if not unit.startswith(SERIES_UNIT_PREFIX):
            return True
        origins = (decode_frame(frame.journal_line).origin for frame in self.repository.get_unit(unit)[0].values())
        unique = dict.fromkeys((origin.slice_position, origin.frame_index) for origin in origins)
        positions = [position for position, _ in unique if position]
        return any(position.expected_count for position in positions) and not describe_missing_slices(positions)

    def decide_unit(self, job: ScoringJob, unit: str) -> int:
        """Return the id of the unit's case, after creating one from all its frames if any frame is pending."""
        with self._decision_lock:
            frames, current_case_id = self.repository.get_unit(unit)
            if not any(frame.is_pending for frame in frames.values()):
                assert current_case_id is not None
                return current_case_id
            decision, worst_id = _decide_frames(job, frames)
            is_sampled = decision.outcome == "accept" and random.SystemRandom().random() < self.sample_rate
            heat_map = None
            needs_heat_map = job.backend.supports_saliency and (is_sampled or decision.outcome == "defer")
            if needs_heat_map and (image := self.repository.get_image(worst_id)):
                heat_map = encode_image(render_saliency_map(job, image.load_pixels(), decision.prediction), "JPEG")
            columns = _build_case_columns(job, decision, frames, worst_id) | {"unit": unit, "sampled": is_sampled}
            return self.repository.add_case(columns, max(frames), current_case_id, heat_map)


def get_scorer_key(job: ScoringJob) -> str:
    """Return the guard id and precision. Scores are comparable only under one such key."""
    return f"{job.guard_id} {job.backend.precision_key}"


def _decide_frames(job: ScoringJob, frames: dict[int, StoredFrame]) -> tuple[Decision, int]:
    """Return the decision and the worst frame's id. A file that only another guard scored makes the unit an error."""
    current = {frame_id: frame for frame_id, frame in frames.items() if frame.scored_by == get_scorer_key(job)}
    if {frame.input_digest for frame in current.values()} == {frame.input_digest for frame in frames.values()}:
        scored = {frame_id: decode_frame(frame.journal_line) for frame_id, frame in current.items()}
    else:
        scored = {
            frame_id: replace(decode_frame(frame.journal_line), prediction=None, error=_OTHER_GUARD_REASON)
            for frame_id, frame in frames.items()
        }
    # There are several decisions only if the server was restarted with another `per`.
    decision = job.policy.merge_decisions(list(job.decide(list(scored.values()))))
    return decision, next(frame_id for frame_id, frame in scored.items() if frame.origin is decision.origin)


def _build_case_columns(
    job: ScoringJob, decision: Decision, frames: dict[int, StoredFrame], worst_id: int
) -> dict[str, Any]:
    policy, row = job.policy, job.columns.to_row(decision)
    settings = policy.settings.to_metadata(policy.classes)
    digests = sorted({frame.input_digest for frame in frames.values()})
    return {
        "received": time.time(),
        "guard": job.guard_id,
        "settings": json.dumps(settings | {"per": policy.per, "arithmetic": job.backend.precision_key}),
        "digest": digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest(),
        **FrameMetadata(*json.loads(frames[worst_id].metadata_json))._asdict(),
        **{name: row[name] for name in ("decision", "label", "score", "p_value")},
        "unfamiliar": decision.p_value is not None and decision.p_value <= policy.settings.false_alarm,
        "worst": worst_id,
        "row": json.dumps(row),
    }


@cache
def _get_sketch_hashes(dimension: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.integers(_SKETCH_SIZE, size=dimension), rng.choice([-1, 1], dimension)


def _encode_sketch(embedding: np.ndarray) -> bytes:
    """Return a unit-norm count sketch of a (D,) embedding, which approximately preserves inner products."""
    buckets, signs = _get_sketch_hashes(len(embedding))
    sketch = np.bincount(buckets, signs * embedding, _SKETCH_SIZE)
    return bytes((sketch / np.linalg.norm(sketch)).astype(_SKETCH_DTYPE).tobytes())


def cluster_sketches(sketches: Sequence[bytes | None]) -> list[int | None]:
    """Return a cluster index for each sketch, by cosine similarity, and None for each missing sketch."""
    if not (present := [sketch for sketch in sketches if sketch]):
        return [None] * len(sketches)
    import torch

    from demur.stats.clustering import cluster_unit_vectors

    vectors = torch.tensor(np.frombuffer(b"".join(present), _SKETCH_DTYPE).reshape(len(present), -1)).float()
    clusters = iter(cluster_unit_vectors(len(present), vectors.__getitem__).tolist())
    return [next(clusters) if sketch else None for sketch in sketches]
