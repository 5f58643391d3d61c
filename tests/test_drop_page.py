"""The drop page in Chromium, and the color scale of saliency maps."""

import base64
import io

import numpy as np
import pytest
from dicom_factory import make_dicom, save_dicom
from PIL import Image
from playwright.sync_api import expect
from server_process import XSS_PAYLOAD, sign_in

import demur
from demur.decision.records import FramePrediction
from demur.guard import get_predictor
from demur.saliency import compute_saliency_intensity

expect.set_options(timeout=30_000)


@pytest.fixture
def id_paths(xss_directory, cell_images):
    """Paths of images that the guard accepts, by ascending OOD score."""
    table = demur.load(xss_directory / "guard").score(cell_images / "val").sort_values("score")
    return table["path"][:40].tolist()


@pytest.fixture
def ood_paths(cell_images):
    return sorted((cell_images / "foreign").glob("*/*"))


@pytest.fixture
def signed_in_page(page, server_url):
    page.goto(server_url)
    sign_in(page, "t")
    expect(page.locator("#guard-summary")).to_contain_text(XSS_PAYLOAD)
    return page


def write_multiframe_dicom(paths, target):
    return save_dicom(make_dicom(np.stack([Image.open(path).convert("RGB") for path in paths]), "RGB"), target)


def test_token_prompt_keeps_pending_files(page, server_url, id_paths):
    page.goto(server_url)
    expect(page.locator("#status")).to_have_text("Enter the token.")
    page.set_input_files("#files", id_paths[:1])
    for token, expected_text in (("x", "That token is wrong."), ("“t”", "curly quote")):
        sign_in(page, token)
        expect(page.locator("#status")).to_contain_text(expected_text)
    sign_in(page, " t ")
    expect(page.locator("#summary")).to_have_text("1 file, none needs a person")
    expect(page.locator("img").first).to_be_visible()
    assert page.title() == "demur"


@pytest.mark.parametrize("width", [1280, 390])
def test_deferred_files_are_listed_first(width, signed_in_page, id_paths, ood_paths):
    page = signed_in_page
    page.set_viewport_size({"width": width, "height": 800})
    page.set_input_files("#files", [*id_paths[:12], *ood_paths[:4]])
    page.set_input_files("#files", [*ood_paths[4:9], *id_paths[12:21]])  # while the first are being scored
    expect(page.locator("#summary")).to_have_text("30 files, 9 need a person")
    expect(page.locator("h2")).to_have_text(["Deferred: ask a person"] * 9 + ["Accepted"] * 21)
    expect(page.locator("#legend-labels")).to_contain_text("deferred from here")
    size = page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]")
    assert size[0] <= width
    assert size[1] <= 800 * (3 if width > 1000 else 7)
    assert page.locator("script").count() == 1


def test_multiframe_file_gets_one_verdict(signed_in_page, id_paths, ood_paths, tmp_path):
    short_file = write_multiframe_dicom([*id_paths[:2], ood_paths[0], id_paths[2]], tmp_path / "cells4.dcm")
    long_file = write_multiframe_dicom([*id_paths, *id_paths, ood_paths[0]], tmp_path / "many.dcm")
    signed_in_page.set_input_files("#files", [short_file, long_file])
    expect(signed_in_page.locator("h2")).to_have_text(["Deferred: ask a person"] * 2)
    expect(signed_in_page.locator("article")).to_contain_text(["frame 3 of 4", "frame 81 of 81"])
    expect(signed_in_page.locator("img")).to_have_count(4)


def test_dropped_directory_with_invalid_files(signed_in_page, id_paths, tmp_path):
    (tmp_path / "study" / "inner").mkdir(parents=True)
    Image.open(id_paths[0]).save(tmp_path / "study" / "inner" / "cell.png")
    for name, size in {".DS_Store": 9, "huge.png": 1_100_000, "<b>.png": 9}.items():
        (tmp_path / "study" / name).write_bytes(b"x" * size)
    cdp_session = signed_in_page.context.new_cdp_session(signed_in_page)
    for event_type in ("dragEnter", "dragOver", "drop"):
        data = {"items": [], "files": [str(tmp_path / "study")], "dragOperationsMask": 1}
        cdp_session.send("Input.dispatchDragEvent", {"type": event_type, "x": 300, "y": 200, "data": data})
    expect(signed_in_page.locator("#summary")).to_have_text("3 files, 2 need a person")
    expected = ["study/<b>.png", "study/huge.png: it is larger than the limit of 1 MB", "study/inner/cell.png"]
    expect(signed_in_page.locator("article")).to_contain_text(expected)


def test_timeout_is_reported_and_can_be_retried(signed_in_page, id_paths):
    page = signed_in_page
    page.evaluate("() => { window.originalTimeout = AbortSignal.timeout; }")
    page.evaluate("() => { AbortSignal.timeout = () => originalTimeout.call(AbortSignal, 300); }")
    page.route("**/verdict", lambda route: None)
    page.set_input_files("#files", id_paths[:3])
    expect(page.locator("#status")).to_contain_text("did not answer in time")
    expect(page.locator("#summary")).to_have_text("3 files, 3 need a person")
    page.unroute("**/verdict")
    page.evaluate("() => { AbortSignal.timeout = originalTimeout; }")
    page.click("#retry")
    expect(page.locator("#summary")).to_have_text("3 files, none needs a person")


def test_heat_map_is_transparent_for_id_and_red_for_ood(signed_in_page, id_paths, ood_paths):
    signed_in_page.set_input_files("#files", [id_paths[0], ood_paths[0]])
    expect(signed_in_page.locator("img")).to_have_count(4)
    sources = signed_in_page.locator("img").evaluate_all("images => images.map(image => image.src)")
    images = [Image.open(io.BytesIO(base64.b64decode(entry.partition(",")[2]))) for entry in sources]
    _, ood_heat_map, id_image, id_heat_map = (
        np.asarray(entry.resize(images[1].size, Image.BICUBIC), int) for entry in images
    )
    assert np.abs(id_heat_map - id_image).max() <= 1
    assert (ood_heat_map[..., 0] - ood_heat_map[..., 1]).max() > 130


def test_saliency_scale_follows_id_score_quantiles(guard):
    policy = get_predictor(guard).create_job().policy
    median, threshold = np.quantile(policy.id_scores, [0.5, 0.95])
    scores = [median - 1, median, threshold, 2 * threshold - median, threshold + 99]
    intensities = [compute_saliency_intensity(policy, FramePrediction((score,), (1.0,), "")) for score in scores]
    np.testing.assert_allclose(intensities, [0, 0, 0.5, 1, 1], atol=1e-5)


def test_report_uses_same_frame_numbering_and_legend(guard, id_paths, ood_paths, cell_images, tmp_path):
    short_file = write_multiframe_dicom(id_paths[:4], tmp_path / "cells4.dcm")
    demur.evaluate(guard, cell_images / "test", {"other": short_file}).save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "cells4.dcm, frame 3 of 4" in page
    assert "deferred from here" in page
