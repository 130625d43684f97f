"""What all pages share, in Chromium: signing in, refreshing, forms and the layout."""

import re

import pytest
from playwright.sync_api import expect

import tinsmith
from tests.support.pages import MARKUP, plot
from tests.support.services import batch, train


def test_signing_in_and_out(service, open_page, team):
    open_page.refusals.append("401")
    page = open_page(None)
    page.goto("/runs?state=idle#key=tml-wrong")
    expect(page.get_by_label("API key")).to_have_value("tml-wrong")
    assert "tml-" not in page.url
    page.keyboard.press("Enter")
    expect(page.get_by_text("This service does not know the API key")).to_be_visible()
    page.get_by_label("API key").fill(team.key)
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_url("/runs?state=idle")
    [cookie] = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], team.key in cookie["value"]) == (True, "Lax", False)

    page.get_by_role("button", name="Sign out").click()
    # A live refresh may find the session ended first, and its navigation then aborts the one that is awaited.
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    page.context.add_cookies([cookie])
    page.goto("/")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_markup_stays_text_on_every_page_and_none_overflows_a_narrow_window(open_page, team):
    trainer = train(team.new_run(MARKUP), [0])
    trainer.log_metrics(1, {MARKUP: 1, f"eval/alarm/{MARKUP}": 1}).result()
    rollout = tinsmith.Rollout([("context", "Say"), ("action", MARKUP), (MARKUP, "?")], 1, {MARKUP: 1}, MARKUP)
    trainer.log_rollouts(1, [rollout]).result()
    with pytest.raises(tinsmith.BadRequestError):
        trainer.forward_backward(batch(0), MARKUP).result()
    key = team.client.create_admin_client().create_api_key(name=MARKUP, role="admin").result().key
    page, run = open_page(key, viewport={"width": 380, "height": 2000}), f"/runs/{trainer.model_id}"
    overlay = f"/compare?run={trainer.model_id}"
    for path in ("/", "/runs", run, overlay, "/admin/keys", "/admin/audit", f"{run}/rollouts"):
        page.goto(path)
        if path in (run, overlay):
            expect(plot(page, MARKUP)).to_be_visible()
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img, main script, #injected").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 380, path
    expect(page.locator("article .role.action")).to_have_text(MARKUP)


def test_the_theme_follows_the_system_until_one_is_chosen(open_page, team):
    page = open_page(team.key, color_scheme="dark")

    def brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() < 50
    page.get_by_role("button", name="Theme").press("Enter")
    page.reload()
    assert brightness() > 200


def test_a_page_says_when_it_is_out_of_date_and_recovers(open_page, team):
    open_page.refusals.append("ERR_INTERNET_DISCONNECTED")
    page = open_page(team.key)
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("out of date")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()
