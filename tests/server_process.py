"""Fixtures and helpers for tests of the server: a running server, an in-process client and a browser page."""

import shutil
import sqlite3
from contextlib import closing

import pandas as pd
import pytest

import demur
from benchmarks.service_harness import ServiceProcess

XSS_PAYLOAD = "<script>document.title='ran'</script>"


def create_client(guard, repository=None, sample_rate=0, **options):
    """Return an in-process client of a server for `guard`, which records its cases if there is a `repository`."""
    from fastapi.testclient import TestClient

    from demur.guard import get_predictor
    from demur.server.app import create_app
    from demur.server.ingestion.recorder import CaseRecorder

    predictor = get_predictor(guard)
    recorder = repository and CaseRecorder(repository, predictor, sample_rate)
    return TestClient(create_app(predictor, recorder=recorder, **options), base_url="http://127.0.0.1")


def to_form_files(paths):
    return [("files", (path.name, path.read_bytes())) for path in paths]


def execute_sql(repository, statement):
    """Run a statement directly on the store's database, and return its rows."""
    with closing(sqlite3.connect(repository.database_path, isolation_level=None)) as connection:
        connection.execute("PRAGMA foreign_keys=ON")
        return connection.execute(statement).fetchall()


def sign_in(page, token):
    page.fill("#token", token)
    page.press("#token", "Enter")


@pytest.fixture(scope="session")
def xss_directory(cell_images, tiny_backbone_options, tmp_path_factory):
    """A directory with a guard and a test table in which one class and the site are named `XSS_PAYLOAD`."""
    directory = tmp_path_factory.mktemp("xss")
    for split in ("train", "test"):
        paths = sorted((cell_images / split).glob("*/*"))
        labels = [XSS_PAYLOAD if path.parent.name == "granular" else path.parent.name for path in paths]
        table = pd.DataFrame({"path": paths, "label": labels, "site": XSS_PAYLOAD})
        table.to_csv(directory / f"{split}.csv", index=False)
    demur.fit(directory / "train.csv", **tiny_backbone_options).save(directory / "guard")
    return directory


@pytest.fixture(scope="session")
def server_url(xss_directory):
    with ServiceProcess(xss_directory / "guard", "--max-upload", 1) as server:
        yield server.url


@pytest.fixture
def page():
    """A Chromium page. An uncaught exception or a Content-Security-Policy violation fails the test."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield page
    assert errors == []
