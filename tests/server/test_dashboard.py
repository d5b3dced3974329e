"""The page at /ui: its files, and what it does in a browser."""

import json
import re
import shutil
from urllib.parse import urljoin

import pytest
from aiohttp.test_utils import TestClient, TestServer

from server.app import create_app
from server.config import ServerConfig
from tests.support.core import slow_steps
from tests.support.http import Stopped, serve_here
from tiers.pages import PeerStats, RemoteStats

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
LINKS = re.compile(r'(?:src=|href=|from |import )"([^"]+)"')


@pytest.fixture
async def http():
    """No request here gets as far as the engine."""
    app = create_app(Stopped(), ServerConfig(api_key="k"), "m")
    async with TestClient(TestServer(app)) as opened:
        yield opened


async def test_the_page_and_all_that_it_links_come_from_the_server_without_a_key(http):
    paths, types = ["/ui"], set()
    for path in paths:
        reply = await http.get(path)
        text = (await reply.text()).replace('xmlns="http://www.w3.org/2000/svg"', "")
        assert reply.status == 200, path
        assert not re.search(r"""://|["'(]//|url\(|@import""", text), path
        policy = reply.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'")
        assert not re.search(r"unsafe|\*|:", policy)
        types.add(reply.content_type)
        paths += {urljoin(path, link) for link in LINKS.findall(text)} - set(paths)
    assert types == {"text/html", "text/css", "text/javascript", "image/svg+xml"}
    assert "/ui/format.js" in paths
    assert (await http.get("/ui/")).url.path == "/ui"
    assert (await http.get("/", headers={"Accept": "text/html,*/*"})).url.path == "/ui"


async def test_nothing_else_is_let_past_the_key(http):
    for path in ("/", "/stats", "/metrics", "/uix", "/ui/files.py", "/ui/..%2Ffiles.py"):
        assert (await http.get(path)).status == 401, path
    assert (await http.post("/ui")).status == 401


@pytest.fixture(scope="module")
def chromium():
    found = shutil.which("chromium") or shutil.which("chromium-browser")
    return found or pytest.skip("there is no chromium on PATH")


@pytest.fixture(scope="module")
def server(chromium, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    settings = {"served_model_name": MARKUP, "api_key": "none", "max_model_len": 400}
    with serve_here(tiny, disk_cache_dir=folder, **settings) as running:
        yield running


@pytest.fixture
async def page(chromium, server):
    """At the prompt for the key. A script's error or a breach of the policy fails the test."""
    from playwright.async_api import async_playwright

    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        opened, faults = await browser.new_page(), []
        opened.on("pageerror", lambda error: faults.append(error))
        opened.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        await opened.goto(f"{server.url}/ui")
        yield opened
        await browser.close()
    assert not faults


async def enter(page, field, text):
    await page.fill(field, text)
    await page.press(field, "Enter")


async def shown(page, selector, pattern):
    found = page.locator(selector, has_text=re.compile(pattern))
    await found.first.wait_for()
    return found


@pytest.mark.full
async def test_it_asks_for_the_key_until_it_is_right_and_keeps_it(page):
    await enter(page, "#key", "wrong")
    await shown(page, "#status", "refused")
    await enter(page, "#key", "none")
    await shown(page, "#status", "0 running")
    await page.reload()
    await shown(page, "#status", "0 running")
    assert await page.is_hidden("#unlock")


@pytest.mark.full
async def test_a_repeated_prompt_shows_as_a_hit_in_the_chat_the_tiers_and_the_charts(page):
    await enter(page, "#key", "none")
    await shown(page, "#status", "running")
    for expected in (r"^\d+ computed", r"^\d+ from device\d+ computed"):
        await page.click("#new-chat")
        await enter(page, "#prompt", "a long question " * 12)
        await shown(page, "#chat .sources", expected)
        await shown(page, "#send", "Send")
    reused = (await page.text_content("#chat .sources .device")).split()[0]
    await shown(page, "#tiers .device .reused", f"^{reused}$")
    await shown(page, "#tiers .host .share", "Off")
    await shown(page, "#tiers .disk .held", "^[1-9]")
    await shown(page, "#saved", r"^(?!0 )[\d.]+ m?s")
    await shown(page, "#recent tr", r"from device.*Nothing more could be reused")
    await shown(page, "#recent tr", r"computedtoken 0Never seen before")
    assert "long question" not in await page.text_content("#recent")
    await page.locator(".bars .device").wait_for()
    assert await page.locator("#charts article:has(.bars i)").count() == 4

    await page.set_viewport_size({"width": 340, "height": 700})
    assert (await page.locator("main").bounding_box())["width"] < 340
    assert await page.evaluate("() => document.documentElement.scrollWidth") == 340


@pytest.mark.full
async def test_the_models_name_and_output_stay_text_and_a_failure_is_shown(page):
    events = [{"choices": [{"delta": {"content": MARKUP}}]}, {"error": {"message": MARKUP}}]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    await page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))
    await enter(page, "#key", "none")
    await enter(page, "#prompt", MARKUP)
    for selector in ("#model", ".user", ".assistant .text", ".assistant .error"):
        found = await shown(page, selector, "bold")
        assert await found.text_content() == MARKUP


@pytest.mark.full
async def test_each_replica_has_a_row_if_there_are_any(page, server):
    await enter(page, "#key", "none")
    await shown(page, "#status", "running")
    assert await page.is_hidden("#replicas")
    stats = server.stats()
    common = {"machine": "here", "role": "both", "core_restarts": 2}
    replicas = [
        common | {"replica": 0, "state": "serving", "stats": stats | {"generated_tokens": 77}},
        common | {"replica": 1, "state": "restarting", "stats": None},
    ]
    await page.route("**/stats", lambda route: route.fulfill(json=stats | {"replicas": replicas}))
    await shown(page, "#replicas tr", "^0herebothserving.*772$")
    await shown(page, "#replicas tr", r"^1herebothrestarting\u2013{6}2$")
    await page.set_viewport_size({"width": 340, "height": 700})
    assert await page.evaluate("() => document.documentElement.scrollWidth") == 340


@pytest.mark.full
async def test_a_remote_store_has_a_card_if_there_is_one(page, server):
    await enter(page, "#key", "none")
    await shown(page, "#status", "running")
    assert await page.is_hidden("#remote")
    stats = server.stats()
    stats["remote"] = vars(RemoteStats(stored_pages=3, skipped_pages=1, failing=True))
    stats["cached_tokens_by_tier"]["remote"] = 32
    await page.route("**/stats", lambda route: route.fulfill(json=stats))
    await shown(page, "#remote", r"failing[^:]*written48\s*Reused32\s*Not written16")


@pytest.mark.full
async def test_a_reply_that_is_stopped_says_where_its_prompt_came_from(page):
    await enter(page, "#key", "none")
    with slow_steps():
        await enter(page, "#prompt", "Go on and on")
        await shown(page, "#chat .sources", "computed")
        await page.click("#send")
        await shown(page, "#send", "Send")
    await shown(page, "#chat .sources", "computedfirst token in")


@pytest.mark.full
async def test_peers_and_cache_groups_are_shown_if_there_are_any(page, server):
    await enter(page, "#key", "none")
    await shown(page, "#status", "running")
    assert await page.is_hidden("#peer") and await page.is_hidden("#groups")
    stats = server.stats() | {"peer": vars(PeerStats(lent_pages=2, faults=1))}
    stats["cache_groups"]["recurrent_state"] = {"held_bytes": 2048, "recomputed_tokens": 30}
    await page.route("**/stats", lambda route: route.fulfill(json=stats))
    await shown(page, "#peer", r"lent32[^:]*Faults1")
    await shown(page, "#groups tr", "^recurrent state2 KiB30$")
