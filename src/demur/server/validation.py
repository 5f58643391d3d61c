"""Authentication, and parsing and validation of requests. Uploads stay in memory and are never logged."""

import asyncio
import ipaddress
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from demur.errors import describe_exception, find_closest_match
from demur.io.records import Item
from demur.server.batching import MAX_FRAMES

NO_STORE_HEADERS = {"Cache-Control": "no-store"}
_UPLOAD_TIMEOUT_SECONDS = 120
_QUERY_OPTIONS = ("per", "heat_maps", "probabilities", "candidates")
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def is_loopback(host: str, has_port: bool = False) -> bool:
    try:
        name = (urlsplit(f"//{host}").hostname or "") if has_port else host
        return name.lower() == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def create_auth_dependency(token: str | None) -> Callable[..., Awaitable[None]]:
    """Return a dependency that requires the bearer `token` or, if there is none, a loopback Host and Origin."""

    async def authenticate(request: Request, response: Response, bearer: _Bearer) -> None:
        response.headers.update(NO_STORE_HEADERS)
        if token and not secrets.compare_digest((bearer.credentials if bearer else "").encode(), token.encode()):
            raise HTTPException(401, "send the token as 'Authorization: Bearer TOKEN'", {"WWW-Authenticate": "Bearer"})
        # The Host check prevents DNS rebinding, and the Origin check cross-site request forgery.
        host, origin = request.headers.get("host", ""), request.headers.get("origin", "//localhost").partition("//")[2]
        if not token and not (is_loopback(host, has_port=True) and is_loopback(origin, has_port=True)):
            raise HTTPException(400, "without a token, the Host and Origin headers must name localhost")

    return authenticate


def check_query_options(names: Sequence[str]) -> None:
    """Raise status 400 for an unknown or repeated query parameter of `POST /score`."""
    for name in names:
        if name not in _QUERY_OPTIONS:
            advice = f"did you mean {find_closest_match(name, _QUERY_OPTIONS)!r}?"
            raise HTTPException(
                400, f"there is no option {name!r}; {advice} The options are {', '.join(_QUERY_OPTIONS)}"
            )
        if names.count(name) > 1:
            raise HTTPException(400, f"the option {name!r} is given more than once")


async def read_uploads(request: Request, max_bytes: int) -> list[Item]:
    """Return the files in the multipart field `files`, or raise status 400, 408 or 413."""
    size_error = HTTPException(413, f"a request may be at most {max_bytes / 1e6:g} MB")
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(400, "send multipart/form-data with the images in the field 'files'")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise size_error

    async def iter_limited_body() -> AsyncGenerator[bytes, None]:
        byte_count = 0
        async for chunk in request.stream():
            if (byte_count := byte_count + len(chunk)) > max_bytes:
                raise size_error
            yield chunk

    parser = MultiPartParser(request.headers, iter_limited_body(), max_files=MAX_FRAMES)
    parser.spool_max_size = max_bytes + 1  # never spill to disk
    try:
        form = await asyncio.wait_for(parser.parse(), _UPLOAD_TIMEOUT_SECONDS)
    except TimeoutError as error:
        raise HTTPException(408, f"the upload took more than {_UPLOAD_TIMEOUT_SECONDS} seconds") from error
    except (MultiPartException, ClientDisconnect, ValueError, LookupError) as error:
        if str(error).startswith("Too many files"):
            raise HTTPException(413, f"a request may hold {MAX_FRAMES:,} files") from error
        raise HTTPException(400, f"the form cannot be parsed: {describe_exception(error)}") from error
    files = form.getlist("files")
    uploads = [Item(file.filename or "upload", await file.read()) for file in files if isinstance(file, UploadFile)]
    await form.close()
    for name in form:
        if name != "files":
            match = find_closest_match(name, ("files", *_QUERY_OPTIONS))
            advice = "the images go in 'files'" if match == "files" else f"{match!r} goes in the URL, as ?{match}=..."
            raise HTTPException(400, f"the form has no field {name!r}; {advice}")
    if not uploads or len(uploads) < len(files):
        raise HTTPException(400, "send the images as files in the field 'files'")
    return uploads
