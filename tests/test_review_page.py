"""The review page, in Chromium."""

import pytest
from playwright.sync_api import expect
from server_process import XSS_PAYLOAD, sign_in, to_form_files

from benchmarks.service_harness import ServiceProcess, write_series
from demur.demo import synthetic


@pytest.fixture(scope="module")
def server(xss_directory, tmp_path_factory):
    with ServiceProcess(
        xss_directory / "guard", "--store", tmp_path_factory.mktemp("reviews") / "store", "--sample", 1
    ) as server:
        yield server


@pytest.mark.parametrize("width", [1280, 390])
def test_review_workflow(width, server, page, tmp_path):
    def upload_series(cell_types, seed):
        tags = {"PatientName": XSS_PAYLOAD[:40], "Manufacturer": XSS_PAYLOAD[:40]}
        form_files = to_form_files(write_series(tmp_path, cell_types, width + seed, **tags))
        return server.client.post("/score?per=series", files=form_files).json()[0]

    def get_review(case):
        details = server.client.get(f"/cases/{case}").json()
        return details["review"], details["reviewer"]

    def get_current_case_id():
        return int(page.inner_text("#case-details").split()[1])

    def trigger_action(key, selector, expected_count):
        page.keyboard.press(key) if width > 1000 else page.click(selector)
        expect(page.locator("#case-count")).to_have_text(expected_count)
        expect(page.locator("main")).to_have_attribute("aria-busy", "false")

    series_case_id = upload_series(["round", synthetic.FAR_OOD_CLASS, "round"], 0)[
        "case"
    ]  # too long for this guard, and so an error
    for seed in range(1, 4):
        upload_series([synthetic.FAR_OOD_CLASS], seed)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"{server.url}/review")
    sign_in(page, "t")
    expect(page.locator("#case-count")).to_have_text("4 cases to review")
    expect(page.locator("#case-details")).to_contain_text(XSS_PAYLOAD[:40])
    expect(page.locator("#classes")).to_contain_text(XSS_PAYLOAD)
    expect(page.locator("#devices")).to_contain_text(XSS_PAYLOAD[:40])
    assert (page.title(), page.locator("script").count(), get_current_case_id()) == ("demur", 1, series_case_id)
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    expect(page.locator("#frame-label")).to_contain_text("frame 2 of 3")
    worst_image = page.get_attribute("#image", "src")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#frame-label")).to_have_text("frame 3 of 3")
    assert page.get_attribute("#image", "src") != worst_image

    page.click("#junk")
    expect(page.locator("#status")).to_contain_text("Enter your name")
    page.keyboard.type("Ann\n")
    trigger_action("j", "#junk", "3 cases to review")
    assert get_review(series_case_id) == ("junk", "Ann")
    expect(page.locator("#heat-map")).to_be_visible()
    trigger_action("u", "#undo", "4 cases to review")
    assert (get_current_case_id(), get_review(series_case_id)) == (series_case_id, (None, None))
    trigger_action("1", "#classes button >> nth=0", "3 cases to review")
    assert get_review(series_case_id) == (XSS_PAYLOAD, "Ann")

    new_class_case_id = get_current_case_id()
    trigger_action("n", "#new-class", "3 cases to review")
    page.keyboard.type("a <b>new</b> junk\n")
    expect(page.locator("#classes")).to_contain_text("a <b>new</b> junk")
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    assert get_review(new_class_case_id) == ("a <b>new</b> junk", "Ann")

    disputed_case_id = get_current_case_id()
    server.client.post(f"/cases/{disputed_case_id}/review", json={"review": "junk", "reviewer": "Bo"})
    trigger_action("c", "#confirm", "2 cases to review")
    expect(page.locator("#last-review")).to_contain_text("another reviewer differs")
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    trigger_action("j", "#junk", "1 case to review")
    expect(page.locator("#other-reviews")).to_contain_text("Bo said junk")
    trigger_action("j", "#junk", "No case is waiting")
    assert get_review(disputed_case_id) == ("junk", "Ann")


def test_pages_work_behind_path_prefix(server, page):
    prefix, requested_urls = f"{server.url}/hospital/demur/", []

    def forward_request(route):
        """Act as a reverse proxy that strips the prefix."""
        requested_urls.append(url := route.request.url)
        route.fulfill(response=route.fetch(url=f"{server.url}/{url.removeprefix(prefix)}"))

    page.route("**/*", forward_request)
    page.goto(prefix)
    sign_in(page, "t")
    page.click("#store-notice a")
    page.wait_for_url(f"{prefix}review")
    sign_in(page, "t")
    expect(page.locator("#case-count")).to_contain_text("case")
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    assert {f"{prefix}static/{name}" for name in ("drop.js", "review.js", "common.css")} <= set(requested_urls)
    assert all(url.startswith(prefix) for url in requested_urls)
