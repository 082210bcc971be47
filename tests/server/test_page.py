"""The page, in Chromium. Screenshots go to the folder that SCREENSHOTS names, if it is set."""

import os
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.oracle import BASE, record
from tests.support.serving import WAIT, serving, until
from tests.support.variants import SMALL, VARIANTS

pytestmark = pytest.mark.slow
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = "lava drifting up <img src=x onerror=\"document.title='run'\"> &amp;"
expect.set_options(timeout=1000 * WAIT)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def open_page(browser):
    """No page may raise an error, or ask another host for anything."""
    contexts, problems = [], []

    def opened(url, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", problems.append)
        page.on("request", lambda request: "//127.0.0.1:" in request.url or problems.append(request.url))
        page.goto(url)
        return page

    yield opened
    for context in contexts:
        context.close()
    assert not [problem for problem in problems if not str(problem).startswith("data:")]


def screenshot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def test_a_causal_video_plays_while_it_is_made(open_page):
    settings = {"device": "cpu", "height": 80, "width": 128, "num_frames": 45, "chunk_frames": 3}
    with serving(settings, config="demo") as server:
        page = open_page(server.url)
        player = page.locator("video")
        with server.held_at(9):  # in the third of four chunks
            video = server.create(prompt="lava drifting up")
            until(lambda: player.count() and player.evaluate("video => video.currentTime") > 1.2)
            expect(player).to_be_visible()
            assert server.status(video)["status"] == "in_progress"
            screenshot(page, "live")
        until(lambda: player.evaluate("video => video.duration") == pytest.approx(45 / 8))
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        assert Path(download.value.path()).read_bytes() == server.path(video).read_bytes()


def test_a_video_is_made_watched_downloaded_and_made_again(open_page):
    with serving({"device": "cpu", "num_frames": 9}, config="demo") as server:
        page = open_page(server.url)
        cards = page.get_by_role("listitem")
        for label, value in {
            "Prompt": MARKUP,
            "Width": "128",
            "Height": "80",
            "Steps": "6",
            "Seed": "9007199254740993",
        }.items():
            page.get_by_label(label).fill(value)
        expect(page.get_by_label("Image", exact=True)).to_be_disabled()

        def wait_for_the_page(index):
            if index == 3:
                until(lambda: any(running.wants_preview for running in server.runner.running.values()))

        with server.at_each_step(wait_for_the_page), server.held_at(4):
            page.get_by_role("button", name="Make video").click()
            expect(cards.locator(".state")).to_have_text("79%")
            expect(cards.get_by_alt_text("Preview")).to_have_js_property("naturalWidth", 16)
            page.get_by_label("Prompt").fill("waves drifting left")
            page.get_by_role("button", name="Make video").click()
            expect(cards.first.locator(".state")).to_have_text("Queued")
            screenshot(page, "running")
            cards.first.get_by_role("button", name="Cancel").click()
            expect(cards).to_have_count(1)

        expect(cards.locator("video")).to_have_js_property("videoWidth", 128)
        expect(cards.locator("video")).not_to_have_js_property("currentTime", 0)
        expect(cards.locator(".prompt")).to_have_text(MARKUP)
        expect(cards.locator(".facts")).to_contain_text("seed 9007199254740993")
        (first,) = server.http.get("/v1/videos").json()["data"]
        with page.expect_download() as download:
            cards.get_by_role("button", name="Download").click()
        assert Path(download.value.path()).read_bytes() == server.path(first).read_bytes()

        cards.get_by_role("button", name="Another seed").click()
        expect(page.locator("video:visible")).to_have_count(2)
        again, _ = server.http.get("/v1/videos").json()["data"]
        assert again["seed"] != first["seed"] and (again["prompt"], again["size"]) == (MARKUP, "128x80")
        assert page.title() == "fastvideo"

        page.get_by_label("Steps").fill("999")
        page.get_by_role("button", name="Make video").click()
        expect(page.locator("#order .error")).to_contain_text("the limit is 200")
        screenshot(page, "gallery")


def test_it_works_with_a_key_on_a_phone_by_keyboard(open_page, model):
    variant = VARIANTS["wan-experts-i2v"]
    variant.ours()
    with serving(BASE | SMALL | {"model_path": model(variant.model)}, api_key="secret") as server:
        page = open_page(server.url, viewport={"width": 320, "height": 640}, color_scheme="dark")
        keyboard = page.keyboard

        def tab_to(control):
            for _ in range(30):
                if control.evaluate("element => element === document.activeElement"):
                    return
                keyboard.press("Tab")
            raise AssertionError(f"Tab never reaches {control}")

        expect(page.get_by_label("API key")).to_be_focused()
        keyboard.type("wrong\n")
        expect(page.locator("#sign-in .error")).to_contain_text("not the server's key")
        screenshot(page, "key")
        keyboard.type("secret\n")
        expect(page.get_by_label("Prompt")).to_be_focused()
        keyboard.type("fox" * 40)
        tab_to(page.get_by_label("Image", exact=True))
        page.get_by_label("Image", exact=True).set_input_files("image.png")
        tab_to(page.get_by_role("button", name="Make video"))
        keyboard.press("Enter")

        expect(page.get_by_role("button", name="Download")).to_be_visible()
        tab_to(page.get_by_role("button", name="Download"))
        expect(page.locator("video")).to_have_js_property("readyState", 4)
        with page.expect_download():
            keyboard.press("Enter")
        (video,) = server.http.get("/v1/videos").json()["data"]
        assert "image" in record(server.path(video))["fingerprints"]
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        screenshot(page, "phone")

        page.on("dialog", lambda dialog: dialog.accept())
        tab_to(page.get_by_role("button", name="Delete"))
        keyboard.press("Space")
        expect(page.get_by_text("None yet")).to_be_visible()


OTHER_SITE = """async ([server, id]) => {
  const body = new FormData();
  body.append("prompt", "a fox");
  await fetch(`${server}/v1/videos`, { method: "POST", body, mode: "no-cors" }).catch(() => {});
  const list = await fetch(`${server}/v1/videos`).then(() => "read", () => "refused");
  const image = new Image();
  image.src = `${server}/v1/videos/${id}/content?variant=thumbnail`;
  return [list, await image.decode().then(() => "read", () => "refused")];
}"""


def test_another_sites_page_gets_nothing(open_page, model):
    with (
        serving(BASE | SMALL | {"model_path": model()}) as server,
        ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as other_site,
    ):
        threading.Thread(target=other_site.serve_forever, daemon=True).start()
        video = server.ended(server.create())
        page = open_page(f"http://127.0.0.1:{other_site.server_port}")
        assert page.evaluate(OTHER_SITE, [server.url, video["id"]]) == ["refused", "refused"]
        assert len(server.http.get("/v1/videos").json()["data"]) == 1
        assert open_page(server.url).evaluate(OTHER_SITE, [server.url, video["id"]]) == ["read", "read"]
        other_site.shutdown()


def test_a_video_plays_with_its_sound_and_a_gif_shows_as_a_picture(open_page, model):
    with serving(VARIANTS["ltx-2"].ours() | {"model_path": model("ltx-2")}) as server:
        server.ended(server.create(output_format="gif"))
        server.ended(server.create())
        page = open_page(server.url)
        player = page.locator("video:visible")
        until(lambda: player.evaluate("video => video.webkitAudioDecodedByteCount > 0 && video.currentTime > 0"))
        assert player.evaluate("video => video.duration") == pytest.approx(17 / 12, abs=1 / 12)
        expect(page.get_by_alt_text("The video", exact=True)).to_have_js_property("naturalWidth", 160)
