import uuid
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from benchmarks.browser import chromium, find_chromium, sign_in
from tests.support.needs import lacking
from tests.support.visitor import Visitor

HURRY = """{
  const later = window.setTimeout;
  window.setTimeout = (work, ms, ...rest) => later(work, work.name === "refreshIfSeen" ? ms / 10 : ms, ...rest);
}"""
"""Live pages refresh ten times as often, since tests would spend most of their time waiting for that."""


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: Playwright keeps an event loop running, beside which `asyncio.run` fails."""
    if find_chromium() is None:
        lacking("the dashboard's tests need chromium on PATH")
    expect.set_options(timeout=60_000)
    with chromium() as browser:
        yield browser


@pytest.fixture
def service(request):
    """The shared embedded service, unless the test is marked `in_both_modes`."""
    return request.getfixturevalue(getattr(request, "param", "embedded"))


@pytest.fixture
def open_page(browser, service):
    """A signed-in page. Afterwards none may have had a console error or have asked another host."""
    trouble, contexts = [], []

    def on_console(message):
        expected = any(words in message.text for words in open_page.refusals)
        if message.type in ("error", "warning") and not expected:
            trouble.append(message.text)

    def open_page(key, path="/", url=service.http_url, **options):
        contexts.append(context := browser.new_context(base_url=url, **options))
        context.set_default_timeout(60_000)
        context.add_init_script(HURRY)
        context.on("request", lambda request: request.url.startswith(url + "/") or trouble.append(request.url))
        context.on("console", on_console)
        context.on("weberror", lambda error: trouble.append(error.error))
        page = context.new_page()
        page.on("dialog", lambda dialog: trouble.append(dialog.message) if dialog.type == "alert" else dialog.accept())
        if key:
            sign_in(page, url, key, path)
        return page

    open_page.refusals = []  # Chromium logs every answer that is no success.
    yield open_page
    for context in contexts:
        context.close()
    assert trouble == []


class Team:
    def __init__(self, service):
        self.name, self.model = f"team-{uuid.uuid4().hex[:8]}", service.model
        self.key = service.new_key(self.name, "admin")
        self.client = service.client(self.key)
        self.rest = self.client.create_rest_client()

    def new_run(self, name):
        return self.client.create_lora_training_client(self.model, rank=4, seed=0, user_metadata={"name": name})


@pytest.fixture
def team(service):
    with (team := Team(service)).client:
        yield team


@pytest.fixture
def visitor(service):
    with ExitStack() as stack:

        def visitor(key=None):
            client = stack.enter_context(Visitor(service))
            return client.sign_in(key) if key else client

        yield visitor
