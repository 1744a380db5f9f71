"""The dashboard in a real Chromium, on a real server with scripted engines."""

import os
import re
import shutil
import signal

import pytest
from gateway.toy import event
from playwright.sync_api import expect, sync_playwright
from support.cards import H100
from support.serving import ADMIN_TOKEN, served, tiny_model

QUIET = [f"--disable-{part}" for part in ("gpu", "quic", "background-networking", "component-update", "sync")]
MARKUP = "<img src=x onerror=alert(1)>"

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory, scripted_command, fake_cards):
    folder = tmp_path_factory.mktemp("dashboard")
    model = {"model": tiny_model(folder), "engine": "vllm"}
    slow_to_start = {"replicas": 2, "env": {"SCRIPTED_START": "2", "SCRIPTED_DELAY": "0.01"}}
    config = {
        "engines": {"vllm": {"command": scripted_command}},
        "models": {"chat": model | slow_to_start, MARKUP: model},
    }
    with served(folder, config, env=fake_cards(H100, H100, H100)) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[*QUIET, "--no-first-run"])


@pytest.fixture
def page(browser, server):
    """Fails its test if the page throws, breaks its own policy, or asks another host for anything."""
    page, trouble = browser.new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith(server.url) or trouble.append(request.url))
    yield page
    page.close()
    assert not trouble


def sign_in(page, server):
    page.goto(server.run("status", "--dashboard").stdout.strip())
    expect(page.locator("#verdict")).to_be_visible()


def test_nothing_is_shown_without_the_admin_token(page, server):
    page.goto(server.url)
    page.get_by_label("Admin token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The server refused that token.")
    assert "chat/0" not in page.content()

    page.get_by_label("Admin token").fill(ADMIN_TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#replicas")).to_contain_text("chat/0")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Admin token")).to_be_visible()
    assert "chat/0" not in page.content()


def test_it_follows_a_replica_through_its_death_and_return(page, server):
    sign_in(page, server)
    assert ADMIN_TOKEN not in page.url
    row = page.locator("#replicas tr", has_text="chat/1")
    expect(page.locator(".card")).to_have_count(3)
    expect(row.locator(".state")).to_have_text("ready")

    os.kill(server.replicas("chat")[1]["pids"][0], signal.SIGKILL)
    expect(page.locator(".share.absent")).to_contain_text("chat/1")
    expect(page.locator("#verdict")).to_have_text("Degraded")
    expect(row.locator(".state")).to_have_text(re.compile("restarting|pending|starting"))

    expect(row.locator(".state")).to_have_text("ready")
    expect(row.locator("[data-label=Restarts]")).to_have_text("1")
    expect(page.locator(".share.absent")).to_have_count(0)
    expect(page.locator("#events")).to_contain_text("SIGKILL")


def test_the_chat_box_streams_an_answer_and_the_traffic_shows(page, server):
    sign_in(page, server)
    page.get_by_label("Message").fill("Count.")
    page.keyboard.press("Enter")
    expect(page.locator("#chat .assistant")).to_contain_text("0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15")
    expect(page.locator("#chat small")).to_contain_text("16 tokens")
    expect(page.locator("#models tr").first.locator("path.requests")).to_have_attribute("d", re.compile("^M"))


def test_markup_in_a_name_a_log_line_or_an_answer_stays_text(page, server):
    sign_in(page, server)
    page.get_by_label("Model whose log to show").select_option(MARKUP)
    expect(page.locator("#log")).to_contain_text(f"scripted engine for {MARKUP}")
    expect(page.locator("#models")).to_contain_text(MARKUP)

    page.route("**/completions", lambda route: route.fulfill(body=event({"choices": [{"delta": {"content": MARKUP}}]})))
    page.get_by_label("Message").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("#chat p")).to_have_text([MARKUP, MARKUP])
    expect(page.locator("img")).to_have_count(0)


def test_it_fits_a_narrow_window_and_follows_the_colour_scheme(page, server):
    page.set_viewport_size({"width": 360, "height": 740})
    sign_in(page, server)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
