"""What the dashboard's tests share."""

import pytest

MARKUP = '<img src=x onerror=alert(1)>"\'></script><b id="injected">{{7*7}}'

in_both_modes = pytest.mark.parametrize(
    "service", ["embedded", pytest.param("cluster", marks=pytest.mark.slow)], indirect=True
)


def plot(page, name):
    caption = page.locator("figcaption").get_by_text(name, exact=True)
    return page.locator("figure").filter(has=caption).get_by_role("application")


def compare(browser, model, other=None, **changes):
    fields = {"prompt": "Tin", "first": model, "second": other or model, "max_tokens": 16, "temperature": 1}
    return browser.send_form("/playground", **fields | changes)
