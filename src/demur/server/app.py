"""The FastAPI application: the scoring endpoints, the web pages and their static files."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, cast

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse
from pydantic import BaseModel

from demur.cases.repository import CaseNotFoundError, CaseStoreError
from demur.decision.records import FrameOrigin, Outcome, ScoredFrame
from demur.errors import DemurError
from demur.inference.predictor import Predictor
from demur.io.records import Frame, Item
from demur.options import ScoringKeywords
from demur.reports.rendering import render_page
from demur.saliency import LEGEND_LABELS, format_legend_gradient
from demur.server import batching
from demur.server.ingestion.recorder import REQUIRED_TAGS, CaseRecorder
from demur.server.validation import NO_STORE_HEADERS, check_query_options, create_auth_dependency, read_uploads

_AggregationUnit = Literal["image", "file", "series"]
_STATUS_BY_ERROR = {CaseNotFoundError: 404, batching.TooManyFramesError: 413, CaseStoreError: 507}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data:; style-src 'self'; script-src 'self'; connect-src 'self'; frame-ancestors 'none'"
)
# Not from `mimetypes`: a host may map .js to text/plain, which browsers reject for modules.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
_STATIC_PATHS = {
    path.name: path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _MEDIA_TYPES
}
_FILES_SCHEMA = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FORM_SCHEMA = {"type": "object", "required": ["files"], "properties": {"files": _FILES_SCHEMA}}
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    400: {"description": "The form lacks `files`, an option or field is unknown, or the guard does not support it."},
    401: {"description": "The token is missing or wrong."},
    408: {"description": "The upload timed out."},
    413: {"description": "The upload is too large, or has too many files or frames."},
    429: {"description": "Too many requests are waiting; try again."},
}


class ScoredRow(BaseModel, extra="allow"):
    """A row of `demur score`. It also has `score_NAME` for each detector, and any requested columns."""

    path: str
    frame: int
    decision: Outcome
    label: str | None
    confidence: float | None
    score: float | None
    p_value: float | None
    reason: str


@dataclass(frozen=True)
class RequestLimits:
    """The limits on the size of a request's body and on concurrent uploads."""

    max_upload_bytes: int = 100_000_000
    max_concurrent_requests: int = 32


def create_app(
    predictor: Predictor,
    token: str | None = None,
    limits: RequestLimits | None = None,
    keywords: ScoringKeywords | None = None,
    default_per: str = "image",
    recorder: CaseRecorder | None = None,
) -> FastAPI:
    """Return the ASGI application. It persists nothing and has no case endpoints unless there is a `recorder`."""
    limits, auth_dependencies = limits or RequestLimits(), [Depends(create_auth_dependency(token))]
    create_job = partial(predictor.create_job, None, keywords, with_features=recorder is not None)
    job, default_unit = create_job(), cast(_AggregationUnit, default_per)
    batcher = batching.FrameBatcher(job, REQUIRED_TAGS if recorder else ())
    executor = ThreadPoolExecutor(limits.max_concurrent_requests)
    request_slots = asyncio.Semaphore(limits.max_concurrent_requests)
    app = FastAPI(title="demur", version=version("demur"), docs=None)

    def score_and_record(
        uploads: list[Item], per: str, max_frames: int, case_ids: dict[FrameOrigin, int]
    ) -> Iterator[tuple[Frame, ScoredFrame]]:
        frames = batcher.score_uploads(uploads, max_frames)
        return recorder.record_request(create_job(per), uploads, frames, case_ids) if recorder else frames

    def compute_rows(uploads: list[Item], per: str, heat_maps: bool, probabilities: bool, candidates: bool) -> Any:
        request_job = create_job(per, probabilities=probabilities, candidates=candidates)
        max_frames = batching.MAX_HEAT_MAPS if heat_maps else batching.MAX_FRAMES
        images: dict[FrameOrigin, batching.FrameImages] = {}
        case_ids: dict[FrameOrigin, int] = {}

        def iter_scored_frames() -> Iterator[ScoredFrame]:
            for frame, scored in score_and_record(uploads, per, max_frames, case_ids):
                if heat_maps:
                    images[scored.origin] = batcher.render_images(frame, scored)
                yield scored

        return [
            request_job.columns.to_row(decision)
            | (images[decision.origin]._asdict() if heat_maps else {})
            | ({"case": case_ids[decision.origin]} if recorder else {})
            for decision in list(request_job.decide(iter_scored_frames()))  # `case_ids` is filled after the last frame
        ]

    def compute_verdict(uploads: list[Item]) -> dict[str, Any]:
        if len(uploads) > 1:
            raise HTTPException(400, f"/verdict takes one file, not {len(uploads)}; /score takes several")
        frames = score_and_record(uploads, default_per, batching.MAX_FRAMES, {})
        try:
            file_policy = create_job("file").policy
        except DemurError:  # the calibration has too few files for the guard's settings
            file_policy = None
        return batching.decide_file(frames, batcher, file_policy).model_dump()

    async def handle_upload(request: Request, compute_body: Callable[[list[Item]], Any]) -> JSONResponse:
        if request_slots.locked():
            raise HTTPException(429, "too many requests are waiting", {"Retry-After": "1"})
        async with request_slots:
            uploads = await read_uploads(request, limits.max_upload_bytes)
            future = executor.submit(lambda: JSONResponse(compute_body(uploads), headers=NO_STORE_HEADERS))
            return await asyncio.wrap_future(future)

    @app.exception_handler(DemurError)
    async def handle_error(request: Request, error: DemurError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, _STATUS_BY_ERROR.get(type(error), 400))

    add_upload_route = partial(
        app.post,
        dependencies=auth_dependencies,
        responses=_ERROR_RESPONSES,
        openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}}}},
    )

    @add_upload_route("/score", response_model=list[ScoredRow])
    async def score_files(
        request: Request,
        per: _AggregationUnit = default_unit,
        heat_maps: bool = False,
        probabilities: bool = False,
        candidates: bool = False,
    ) -> Any:
        """Accept or defer the uploaded images. A file that cannot be read is a row with the decision `error`."""
        check_query_options([name for name, _ in request.query_params.multi_items()])
        return await handle_upload(
            request, lambda uploads: compute_rows(uploads, per, heat_maps, probabilities, candidates)
        )

    @add_upload_route("/verdict", response_model=batching.Verdict)
    async def get_verdict(request: Request) -> Any:
        """Return one decision for one file, with the image and the saliency map of its worst frame."""
        return await handle_upload(request, compute_verdict)

    @app.get("/guard", dependencies=auth_dependencies)
    async def describe_guard() -> dict[str, Any]:
        """Return the guard's id, classes and settings, and the legend of its saliency maps."""
        return {
            "id": job.guard_id,
            "classes": job.policy.classes.names,
            **job.policy.settings.to_metadata(job.policy.classes),
            **({"finding_thresholds": job.policy.labeler.thresholds} if job.policy.classes.multi_label else {}),
            "keeps_cases": recorder is not None,
            "upload_bytes": limits.max_upload_bytes,
            "heat_key": {"background": format_legend_gradient(), "labels": LEGEND_LABELS},
        }

    @app.get("/health")
    async def check_health() -> dict[str, str]:
        """Respond once the guard is loaded. It needs no token."""
        return {"status": "ok"}

    # The pages and static files contain no data, so they need no token.
    app.get("/", include_in_schema=False)(lambda: _render_web_page("drop"))
    app.get("/static/{name}", include_in_schema=False)(_get_static_file)
    if recorder:
        from demur.server.case_routes import create_case_router

        app.include_router(create_case_router(recorder.repository, job), dependencies=auth_dependencies)
        app.get("/review", include_in_schema=False)(lambda: _render_web_page("review"))
    return app


def _render_web_page(name: str) -> HTMLResponse:
    html = render_page(f"{name}.html", __package__, page_name=name)
    return HTMLResponse(html, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY})


async def _get_static_file(name: str) -> FileResponse:
    """Return a script or a style sheet. Browsers must revalidate it, so that it matches the page after an upgrade."""
    if (path := _STATIC_PATHS.get(name)) is None:
        raise HTTPException(404)
    return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers={"Cache-Control": "no-cache"})
