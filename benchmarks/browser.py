"""The Chromium that is on PATH, for the dashboard's benchmark and tests."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Page, sync_playwright

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# With a new frame host for each document, Chromium can hang if a context closes while its page navigates:
# https://issues.chromium.org/issues/536385539
# This replaces Playwright's own list, so it repeats the feature that keeps Chromium from asking Google for accounts.
_FEATURES = "--enable-features=RenderDocument:level/crashed-frame,SkipListAccountsWithoutGaiaCookies"


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def chromium() -> Iterator[Browser]:
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=find_chromium(), args=[*_QUIET, _FEATURES]) as browser,
    ):
        yield browser


def sign_in(page: Page, http_url: str, key: str, path: str = "/") -> None:
    page.goto(http_url + path)
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    page.wait_for_url(http_url + path)
