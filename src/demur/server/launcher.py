"""Validates the server's options, binds its socket and runs it under uvicorn."""

import socket
from collections.abc import Callable
from functools import partial

from demur.errors import DemurError, format_option, import_optional
from demur.inference.predictor import Predictor
from demur.options import ScoringKeywords
from demur.server.ingestion.worker import CaseStoreOptions, start_ingestion
from demur.utils.console import logger


def serve(
    load_predictor: Callable[[], Predictor],
    host: str,
    port: int,
    token: str | None,
    max_upload: float,
    max_waiting: int,
    keywords: ScoringKeywords,
    per: str,
    store_options: CaseStoreOptions,
) -> None:
    """Serve until interrupted. `max_upload` is in MB. The options are validated before the predictor is loaded.

    The default precision is float32 where `score` would use bfloat16, in which p-values depend on the batch.
    """
    uvicorn = import_optional("uvicorn", "serve", "The service")
    for module in ("fastapi", "python_multipart", *(["prometheus_client"] if store_options.store else [])):
        import_optional(module, "serve", "The service")
    from demur.server.app import RequestLimits, create_app
    from demur.server.validation import is_loopback

    if not is_loopback(host) and not token:
        advice = f"set DEMUR_TOKEN or {format_option('token')}"
        raise DemurError(f"{format_option('host', host)} is not a loopback address, so it needs a token: {advice}")
    if token and not (token.isascii() and token.isprintable() and token == token.strip()):
        raise DemurError("the token must be printable ASCII with no leading or trailing space")
    predictor = load_predictor()
    create_job = partial(predictor.create_job, per=per, with_features=bool(store_options.store))
    if not keywords.get("precision") and create_job(keywords=keywords).backend.precision_key.startswith("bf16"):
        keywords = keywords | {"precision": "fp32"}
    job, limits = create_job(keywords=keywords), RequestLimits(int(max_upload * 1e6), max_waiting)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise DemurError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener, start_ingestion(store_options, predictor, job) as recorder:
        app = create_app(predictor, token, limits, keywords, per, recorder)
        url_host = f"[{host}]" if ":" in host else host
        logger.info("Serving on http://%s:%d (Ctrl-C stops it)", url_host, listener.getsockname()[1])
        uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])
