"""The endpoints of the case store: the review queue, case details, reviews, the trend and Prometheus metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, HTTPException, Path, Query, Response
from PIL import ImageOps
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic import BaseModel, Field, StringConstraints

from demur.cases.monitoring import compute_rate_bound, compute_trend, find_drift_alarms
from demur.cases.repository import (
    CaseDetails,
    CaseNotFoundError,
    CaseRepository,
    CaseRow,
    ReviewKind,
    StoredImage,
    format_timestamp,
    get_active_reviews,
)
from demur.data.classes import FINDING_SEPARATOR, NO_FINDING, Classes, split_findings
from demur.decision.records import Outcome
from demur.inference.job import ScoringJob
from demur.inference.journal import decode_frame
from demur.io.preprocessing import Preprocessing
from demur.reports.rendering import encode_image
from demur.server.ingestion.recorder import cluster_sketches
from demur.server.ingestion.sources import list_inbox_files
from demur.utils.outputs import encode_data_uri

_SAMPLED_FRACTION = 0.1  # of the queue is reserved for sampled accepted cases, so that a backlog never hides them
_THUMBNAIL_SIZE = (96, 96)
_MAX_INT64 = 2**63 - 1
_METRIC_DESCRIPTIONS = {
    "cases_waiting": "Cases that wait for a review.",
    "cases_reviewed": "Cases whose reviewers agree.",
    "frames_pending": "Frames whose series is still open.",
    "last_case_timestamp_seconds": "When the last case was made.",
}
_CaseId = Annotated[int, Path(ge=1, le=_MAX_INT64)]
_MAX_NAME_LENGTH, _MAX_LABEL_LENGTH = 200, 10_000  # a label may join many findings
_Text = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[^\x00-\x1f]*$")]


class ReviewRequest(BaseModel, extra="forbid"):
    """A review. It supersedes those numbered up to `seen`, the last one that was shown to the reviewer."""

    review: Literal["label", "confirm", "junk", "undo"] = "label"
    label: Annotated[_Text, StringConstraints(max_length=_MAX_LABEL_LENGTH)] = ""
    reviewer: Annotated[_Text, StringConstraints(max_length=_MAX_NAME_LENGTH)] = ""
    seen: Annotated[int, Field(ge=0, le=_MAX_INT64)] = 0


def create_case_router(repository: CaseRepository, job: ScoringJob) -> APIRouter:
    """Return the router for `repository`. Drift alarms cover the cases of the guard of `job`."""
    router, policy, preprocessing = APIRouter(), job.policy, job.backend.preprocessing
    rate_bound = compute_rate_bound(policy.settings.false_alarm, 1 / policy.conformal.step_p_values[-1] - 1)

    @router.get("/cases")
    def list_cases(
        response: Response,
        status: Literal["waiting", "all"] = "waiting",
        limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
        after: Annotated[int, Query(ge=0, le=_MAX_INT64)] = 0,
        thumbnails: bool = False,
    ) -> list[dict[str, Any]]:
        """List waiting cases, worst first and grouped by similarity; or current cases `after` an id, oldest first."""
        if status == "waiting":
            total_count, cases = repository.list_waiting_cases(limit, round(limit * _SAMPLED_FRACTION))
            rows = _build_review_queue(cases, preprocessing if thumbnails else None)
        else:
            total_count, rows = repository.list_current_cases(after, limit)
        response.headers["X-Total-Count"] = str(total_count)
        return rows

    @router.get("/cases/{case}")
    def get_case(case: _CaseId) -> dict[str, Any]:
        """Return a case with its settings, saliency map and reviews. `worst` indexes the frame that decided it."""
        details = repository.get_case(case)
        frame_ids, image, active = _sort_frame_ids(details), details.worst_image, get_active_reviews(details.reviews)
        return details.row | {
            "digest": details.digest,
            "settings": details.settings,
            "device": details.device,
            "patient": image.patient_name if image else "",
            "frame_count": len(frame_ids),
            "worst": frame_ids.index(details.worst_frame_id),
            "heat_map": encode_data_uri(image.heat_map, "jpeg") if image and image.heat_map else None,
            "reviews": [
                review._asdict() | {"reviewed": format_timestamp(review.reviewed), "stands": review in active}
                for review in details.reviews
            ],
        }

    @router.get("/cases/{case}/frames/{frame}")
    def get_frame(case: _CaseId, frame: int) -> dict[str, str | None]:
        """Return a frame as the model saw it, or null if its image is not stored. `frame` counts from 0."""
        frame_ids = _sort_frame_ids(repository.get_case(case))
        if not 0 <= frame < len(frame_ids):
            raise CaseNotFoundError(f"case {case} has no frame {frame}; expected 0 to {len(frame_ids) - 1}")
        return {"image": _to_data_uri(repository.get_image(frame_ids[frame]), preprocessing)}

    @router.post("/cases/{case}/review")
    def add_review(case: _CaseId, body: ReviewRequest) -> dict[str, Any]:
        """Assign a known or new class, confirm the guard's, mark the case as junk, or undo your last review of it.

        For a multi-label guard, `label` is the findings joined by `|`, or `No Finding`.
        """
        if (body.review == "label") != bool(body.label):
            raise HTTPException(422, "give either a 'label', or a 'review' of confirm, junk or undo")
        kind: ReviewKind = "class" if body.review in ("label", "confirm") else body.review
        label = _normalize_label(body.label, policy.classes) if body.label else None
        repository.add_review(case, body.reviewer, kind, label, body.seen)
        return get_case(case)

    @router.get("/classes")
    def list_classes() -> list[str]:
        """List the guard's classes, then those that reviewers have added."""
        classes, labels = policy.classes, repository.get_reviewed_labels()
        if not classes.multi_label:
            return list(dict.fromkeys([*classes.names, *labels]))
        names = (name for label in labels for name in split_findings(label) if not classes.contains_label(name))
        return list(dict.fromkeys([*split_findings(classes.format_label(classes.findings)), *names]))

    @router.get("/trend")
    def get_trend() -> dict[str, Any]:
        """Return the counts of cases, deferrals and reviewed errors by week and device, and the drift alarms."""
        return compute_trend(repository, job.guard_id, rate_bound)

    @router.get("/metrics", response_class=Response)
    def get_metrics() -> Response:
        """Return metrics in Prometheus's text format. No label comes from an image, a file name or a review."""
        collector = _StoreCollector(repository, job.guard_id, rate_bound)
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    return router


def _normalize_label(text: str, classes: Classes) -> str:
    """Return a reviewer's label in the guard's spelling. Findings are in logit order, followed by any new ones."""
    names = split_findings(text) if classes.multi_label else (text,)
    new_names = sorted({name for name in names if not classes.contains_label(name)})
    if not names or any(len(name) > _MAX_NAME_LENGTH for name in new_names):
        raise HTTPException(422, f"'label' must hold class names of 1 to {_MAX_NAME_LENGTH} characters")
    return FINDING_SEPARATOR.join(filter(None, [classes.format_label(names), *new_names])) or NO_FINDING


def _build_review_queue(
    cases: list[tuple[CaseRow, StoredImage | None]], preprocessing: Preprocessing | None
) -> list[CaseRow]:
    """Return the rows with each cluster of similar cases made contiguous, and thumbnails if `preprocessing` is set."""
    # Sketches of different guards are not comparable, so only those of the latest guard are clustered.
    guard_id = max(cases, key=lambda case: case[0]["case"])[0]["guard"] if cases else None
    sketches = [
        image.sketch if image and row["decision"] == "defer" and row["guard"] == guard_id else None
        for row, image in cases
    ]
    groups: dict[tuple[str, int | None], list[CaseRow]] = {}
    for (row, image), cluster in zip(cases, cluster_sketches(sketches), strict=True):
        thumbnail = preprocessing and _to_data_uri(image, preprocessing, is_thumbnail=True)
        groups.setdefault((row["decision"], cluster), []).append(row | {"group": cluster, "thumbnail": thumbnail})
    return [row for rows in groups.values() for row in rows]


def _sort_frame_ids(details: CaseDetails) -> list[int]:
    """Return the frame ids by InstanceNumber. Of a slice sent twice, the last in `journal_lines` is kept."""
    sort_keys: dict[object, tuple[int, int]] = {}
    for frame_id, line in details.journal_lines.items():
        origin = decode_frame(line).origin
        position = origin.slice_position
        duplicate_key = position and position.get_duplicate_key(origin.frame_index, origin.group_keys.digest)
        sort_keys[duplicate_key or frame_id] = (position and position.instance_number) or 0, frame_id
    return [frame_id for _, frame_id in sorted(sort_keys.values())]


def _to_data_uri(stored: StoredImage | None, preprocessing: Preprocessing, is_thumbnail: bool = False) -> str | None:
    if stored is None or (pixels := stored.load_pixels()).ndim != 3:
        return None
    image = preprocessing.to_display_image(pixels)
    if is_thumbnail:
        return encode_data_uri(encode_image(ImageOps.contain(image, _THUMBNAIL_SIZE), "JPEG"), "jpeg")
    return encode_data_uri(encode_image(image), "png")


@dataclass
class _StoreCollector(Collector):
    """The store's Prometheus metrics. All are gauges, since retention lowers them."""

    repository: CaseRepository
    guard_id: str
    rate_bound: float

    def collect(self) -> Iterator[GaugeMetricFamily]:
        decision_counts, totals = self.repository.get_statistics()
        cases = GaugeMetricFamily("demur_cases", "Current cases in the store.", labels=["decision"])
        for decision in get_args(Outcome):
            cases.add_metric([decision], decision_counts.get(decision, 0))
        yield cases
        for name, description in _METRIC_DESCRIPTIONS.items():
            yield GaugeMetricFamily(f"demur_{name}", description, totals[name])
        alarm = GaugeMetricFamily("demur_drift_alarm", "1 while any drift alarm is active.", labels=["guard"])
        alarm.add_metric([self.guard_id], bool(find_drift_alarms(self.repository, self.guard_id, self.rate_bound)))
        yield alarm
        yield GaugeMetricFamily(
            "demur_inbox_files", "Instances not yet scored.", len(list_inbox_files(self.repository))
        )
