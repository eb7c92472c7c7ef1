"""The page, in a real browser."""

import shutil

import pytest
from analysis.recordings import record, saved
from support import gputwin, output

HOSTILE = "</title></code><img src=x onerror=alert(1)><script>alert(2)</script>"


@pytest.fixture
def browser_page():
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    flags = "--disable-background-networking", "--disable-component-update", "--disable-sync"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser, args=flags).new_page()


def test_the_page_draws_offline_and_stack_text_stays_text(browser_page, make_runtime, tmp_path):
    snapshot, page = record(make_runtime("8GiB").session()), browser_page
    for entry in snapshot["device_traces"][0]:
        entry["frames"] = [{"filename": "<b>x.py", "line": 3, "name": HOSTILE}]
    path, requests = tmp_path / "page.html", []
    output(gputwin("replay", "--memory", "1GiB", "--html", path, saved(tmp_path, snapshot)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert requests == [path.as_uri()]
    assert page.locator("script, img").count() == 0
    text = page.inner_text("body")
    assert HOSTILE in text and "<b>x.py:3" in text and "capacity, less the context" in text
    for label in "Memory over time", "Segments at the peak":
        assert page.get_by_role("img", name=label).bounding_box()["height"] > 100
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
