"""The scoring endpoints and static files, and the evaluation report in Chromium. All traffic stays on loopback."""

import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from server_process import XSS_PAYLOAD, create_client, to_form_files
from starlette.formparsers import MultiPartParser

import demur
from demur.cases.repository import CaseRepository
from demur.inference.job import ScoringJob
from demur.server.app import RequestLimits


@pytest.fixture(scope="module")
def image_paths(cell_images):
    return sorted((cell_images / "test").glob("*/*"))[::4]


def test_uploads_are_not_spooled_to_disk(guard, monkeypatch):
    spilled, large_upload = [], {"files": ("big.jpg", bytes(3_000_000))}
    monkeypatch.setattr("tempfile.SpooledTemporaryFile.rollover", lambda file: spilled.append(file))
    assert create_client(guard).post("/score", files=large_upload).status_code == 200
    assert not spilled

    # The same upload does spill with Starlette's own setting, so the check above can fail.
    monkeypatch.setattr(MultiPartParser, "spool_max_size", property(lambda _: 1 << 20, lambda *_: None))
    create_client(guard).post("/score", files=large_upload)
    assert spilled


def test_score_endpoint_matches_guard_score(guard, image_paths):
    client = create_client(guard)
    rows = client.post("/score", files=[*to_form_files(image_paths), ("files", ("big.jpg", bytes(3_000_000)))]).json()
    expected = guard.score(image_paths)
    assert list(rows[0]) == list(expected.columns)
    np.testing.assert_allclose([row["p_value"] for row in rows[:-1]], expected["p_value"], atol=0.02)
    assert (rows[-1]["decision"], rows[-1]["score"]) == ("error", None)
    assert client.get("/health").json() == {"status": "ok"}
    assert (
        "multipart/form-data" in client.get("/openapi.json").json()["paths"]["/score"]["post"]["requestBody"]["content"]
    )


def test_invalid_requests_get_client_error_status(guard, image_paths):
    client = create_client(guard, limits=RequestLimits(max_upload_bytes=10_000))
    form_headers = {"content-type": "multipart/form-data; boundary=b"}
    part_header = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n'
    for request, status in (
        ({}, 400),
        ({"files": {"other": b"x"}}, 400),
        ({"content": b"junk", "headers": form_headers}, 400),
        ({"content": b"junk", "headers": {"content-type": "multipart/form-data"}}, 400),
        ({"files": to_form_files(image_paths)}, 413),
        ({"content": iter([part_header, bytes(20_000)]), "headers": form_headers}, 413),
        ({"files": to_form_files(image_paths[:1]), "headers": {"host": "elsewhere.invalid"}}, 400),
        ({"files": to_form_files(image_paths[:1]), "params": {"per": "patient"}}, 422),
    ):
        assert client.post("/score", **request).status_code == status, request


def test_file_count_limit(guard, image_paths):
    client, empty = create_client(guard), ("files", ("empty", b""))
    rows = client.post("/score", files=[empty] * 9_999 + to_form_files(image_paths[:1])).json()
    assert len(rows) == 10_000
    assert rows[-1]["decision"] != "error"
    response = client.post("/score", files=[empty] * 10_001)
    assert (response.status_code, response.json()["detail"]) == (413, "a request may hold 10,000 files")


def test_unknown_options_and_fields_are_rejected(guard, image_paths):
    client, form_files = create_client(guard), to_form_files(image_paths[:1])
    for request, expected_text in (
        ({"params": {"heatmaps": "true"}}, "did you mean 'heat_maps'"),
        ({"params": {"false_alarms": "0.01"}}, "no option 'false_alarms'"),
        ({"params": [("per", "file"), ("per", "image")]}, "more than once"),
        ({"data": {"per": "series"}}, "as ?per="),
        ({"files": [*form_files, ("file", form_files[0][1])]}, "no field 'file'; the images go in 'files'"),
    ):
        response = client.post("/score", **{"files": form_files} | request)
        assert response.status_code == 400
        assert expected_text in response.json()["detail"]
    for option in client.get("/openapi.json").json()["paths"]["/score"]["post"]["parameters"]:
        params = {option["name"]: option["schema"]["default"]}
        assert client.post("/score", files=form_files, params=params).status_code == 200


def test_bearer_token_is_required(run_cli, guard, guard_file, image_paths):
    assert "needs a token" in run_cli("serve", guard_file, "--host", "0.0.0.0").stderr
    client = create_client(guard, token="right")
    for headers, status in (
        ({}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Bearer right"}, 200),
    ):
        assert client.post("/score", files=to_form_files(image_paths[:1]), headers=headers).status_code == status


def test_concurrency_limit_gives_status_429(guard, image_paths, monkeypatch):
    started_event, release_event, score_batch = threading.Event(), threading.Event(), ScoringJob.score_batch
    monkeypatch.setattr(
        ScoringJob, "score_batch", lambda *args: (started_event.set(), release_event.wait(20), score_batch(*args))[2]
    )
    with (
        create_client(guard, limits=RequestLimits(max_concurrent_requests=1)) as client,
        ThreadPoolExecutor() as executor,
    ):
        first = executor.submit(client.post, "/score", files=to_form_files(image_paths[:1]))
        started_event.wait(20)
        assert client.post("/score", files=to_form_files(image_paths[:1])).status_code == 429
        release_event.set()
        assert first.result().status_code == 200


def test_port_in_use_is_reported(run_cli, guard_file):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "cannot listen" in run_cli("serve", guard_file, "--port", listener.getsockname()[1]).stderr


def test_concurrent_clients_get_their_own_rows(server_url, xss_directory, image_paths):
    def post_file(path):
        form_files = [*to_form_files([path]), ("files", ("cut.png", path.read_bytes()[:99]))]
        return httpx.post(
            f"{server_url}/score", files=form_files, headers={"Authorization": "Bearer t"}, timeout=60
        ).json()

    with ThreadPoolExecutor(8) as executor:
        responses = list(executor.map(post_file, image_paths))
    np.testing.assert_allclose(
        [rows[0]["score"] for rows in responses],
        demur.load(xss_directory / "guard").score(image_paths)["score"],
        rtol=1e-3,
        atol=1e-2,
    )
    assert {rows[1]["decision"] for rows in responses} == {"error"}


def test_pages_load_scripts_only_from_static_files(guard, tmp_path):
    client = create_client(guard, CaseRepository.open_or_create(tmp_path / "store"), token="t")
    for route in ("/", "/review"):
        response = client.get(route)
        policy = response.headers["Content-Security-Policy"]
        assert "script-src 'self';" in policy
        assert "unsafe" not in policy
        urls = re.findall(r'(?:src|href)="(static/[^"]+)"', response.text)
        media_types = [client.get(url).raise_for_status().headers["Content-Type"].split(";")[0] for url in urls]
        assert media_types == ["text/css", "text/css", "text/javascript"]
    assert client.get("/static/missing.js").status_code == 404


def has_loaded_all_images(page):
    return page.locator("img").evaluate_all(
        "images => images.length > 0 && images.every(image => image.naturalWidth > 0)"
    )


def test_evaluation_report_renders_offline_and_escapes_labels(page, run_cli, xss_directory, cell_images, tmp_path):
    command = [
        "evaluate",
        xss_directory / "guard",
        xss_directory / "test.csv",
        "--unknown",
        f"$<b>_^$={cell_images / 'foreign'}",
        "--report",
    ]
    assert run_cli(*command, tmp_path / "full.html").returncode == 0
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "full.html").as_uri())
    assert (page.title(), page.locator("script").count()) == ("Guard evaluation", 0)
    assert all(
        expected_text in page.inner_text("body")
        for expected_text in (XSS_PAYLOAD, "$<b>_^$", "Least familiar", "synthetic_0")
    )
    assert has_loaded_all_images(page)
    assert all(
        expected_text in page.inner_text("body")
        for expected_text in (demur.load(xss_directory / "guard").id, "test.csv")
    )
    assert page.locator("h2").first.inner_text() == "What happens to the cases"
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert min(page.locator(".charts img").evaluate_all("images => images.map(image => image.width)")) > 300
    assert [url for url in requests if not url.startswith(("data:", "file:"))] == []
    run_cli(*command, tmp_path / "bare.html", "--no-images", "--no-paths")
    assert not any(
        expected_text in (tmp_path / "bare.html").read_text()
        for expected_text in ("synthetic_0", "image/jpeg", "test.csv", str(cell_images))
    )
