"""What all pages share, in Chromium: signing in, refreshing, forms and the layout."""

import re

import pytest
from playwright.sync_api import expect

import tinsmith
from tests.support.pages import MARKUP, plot
from tests.support.services import batch, train
from tinsmith_service.dashboard.formats import compact, size
from tinsmith_service.dashboard.labels import in_page_words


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


OUT_OF_SIGHT = """[...document.querySelectorAll("td, button, a, input, select")]
    .filter((each) => each.getBoundingClientRect().right > innerWidth).map((each) => each.outerHTML)"""


def test_markup_stays_text_on_every_page_and_a_narrow_window_shows_every_action_and_result(open_page, team):
    trainer = train(team.new_run(MARKUP), [0])
    trainer.save_state("a-long-name-" * 8).result()
    trainer.log_metrics(1, {MARKUP: 1, f"eval/alarm/{MARKUP}": 1}).result()
    rollout = tinsmith.Rollout([("context", "Say"), ("action", MARKUP), (MARKUP, "?")], 1, {MARKUP: 1}, MARKUP)
    trainer.log_rollouts(1, [rollout]).result()
    with pytest.raises(tinsmith.BadRequestError):
        trainer.forward_backward(batch(0), MARKUP).result()
    key = team.client.create_admin_client().create_api_key(name=MARKUP, role="admin").result().key
    page, run = open_page(key, viewport={"width": 380, "height": 2000}), f"/runs/{trainer.model_id}"
    overlay = f"/compare?run={trainer.model_id}"
    for path in ("/", "/runs", run, overlay, "/admin/keys", "/failures", "/admin/audit", f"{run}/rollouts"):
        page.goto(path)
        if path in (run, overlay):
            expect(plot(page, MARKUP)).to_be_visible()
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img, main script, #injected").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 380, path
        assert page.evaluate(OUT_OF_SIGHT) == [], path
    expect(page.locator("article .role.action")).to_have_text(MARKUP)


def test_the_theme_follows_the_system_until_one_is_chosen(open_page, team):
    page = open_page(team.key, color_scheme="dark")

    def brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() < 50
    page.get_by_role("button", name="Theme").press("Enter")
    page.reload()
    assert brightness() > 200


def test_a_page_says_in_sight_when_it_is_out_of_date_and_recovers(open_page, team):
    open_page.refusals += ["ERR_INTERNET_DISCONNECTED", "400"]
    page = open_page(team.key, viewport={"width": 380, "height": 300})
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("out of date")
    page.keyboard.press("End")
    expect(page.get_by_role("heading", name="Overview")).not_to_be_in_viewport()
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()
    page.goto("/jobs?state=none")
    for _ in range(2):
        page.wait_for_event("response", lambda response: response.status == 400)
    assert page.get_by_role("alert").is_hidden(), "a refusal that still holds is not out of date"


def test_what_was_typed_does_not_outlive_a_sign_in_that_another_tab_replaces(service, open_page, team):
    page = open_page(team.key, "/playground")
    page.get_by_label("Prompt").fill("A draft")
    other = page.context.new_page()
    other.goto("/sign-in")
    other.get_by_label("API key").fill(service.new_key(team.name))
    other.keyboard.press("Enter")
    expect(page.get_by_role("banner")).to_contain_text("member")
    expect(page.get_by_label("Prompt")).to_have_value("")
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_the_focus_stays_on_its_run_while_rows_come_and_go(open_page, team):
    first, _ = team.new_run("first"), team.new_run("second")
    page = open_page(team.key, "/runs")
    (link := page.get_by_role("link", name="first")).focus()
    team.new_run("third")
    expect(page.get_by_role("link", name="third")).to_be_visible()
    expect(link).to_be_focused()
    team.rest.delete_training_run(first.model_id).result()
    expect(link).to_be_hidden()
    team.new_run("fourth")
    expect(page.get_by_role("link", name="fourth")).to_be_visible()
    assert page.evaluate("document.activeElement.closest('table') !== null")


MORPH = """async (html) => {
  const { morphPage } = await import("/static/morph.js");
  const fresh = Object.assign(document.createElement("main"), { innerHTML: html });
  const wanted = fresh.cloneNode(true);
  morphPage(document.querySelector("main"), fresh);
  return document.querySelector("main").textContent === wanted.textContent;
}"""


def test_a_refresh_keeps_what_is_the_users_and_takes_the_rest_from_the_server(open_page):
    def form(served, options):
        choices = "".join(f"<option {'selected' * (each == served)}>{each}</option>" for each in options)
        texts = f'<input name="typed" value="{served}"><input name="untouched" value="{served}">'
        return f'<div>{texts}<select name="chosen">{choices}</select><select name="left">{choices}</select></div>'

    page, details = open_page(None), "<details><summary>More</summary>Text</details>"
    page.goto("/sign-in")
    assert page.evaluate(MORPH, f"{form('a', 'abc')} {details}")
    page.get_by_text("More").click()
    page.locator("[name=chosen]").select_option("c")
    page.locator("[name=typed]").fill("mine")
    page.keyboard.press("ArrowLeft")
    for html in (f"<div>News</div> text {form('b', 'zabc')}{details}", f"{details}{form('b', 'cb')}<p>Last</p>"):
        assert page.evaluate(MORPH, html)
        assert [each.input_value() for each in page.locator("main [name]").all()] == ["mine", "b", "c", "b"]
        assert page.evaluate("[document.activeElement.name, document.activeElement.selectionStart]") == ["typed", 3]
        assert page.evaluate("document.querySelector('details').open")


@pytest.mark.parametrize(
    ("message", "worded"),
    [
        ("the quota open_runs is 0", "the quota “Open runs” is 0"),
        ("the run's max_tokens is 'max_tokens'", "the run's “Most tokens” is 'max_tokens'"),
        ("no checkpoint tinsmith://run/weights/open_runs", "no checkpoint tinsmith://run/weights/open_runs"),
    ],
)
def test_messages_use_the_pages_words_but_leave_the_users_own(message, worded):
    assert in_page_words(message) == worded


def test_amounts_take_the_next_unit_rather_than_an_exponent():
    amounts = (0, 999, 1000, 20.5e9, 999.7e9, 1.2e12)
    assert [*map(size, amounts)] == ["0 B", "999 B", "1 kB", "20.5 GB", "1 TB", "1.2 TB"]
    assert [*map(compact, amounts)] == ["0", "999", "1k", "20.5B", "1T", "1.2T"]


def test_a_form_that_is_sent_again_before_its_next_page_loads_is_the_same_request(service, open_page, team):
    page, bodies = open_page(None), []
    page.goto("/sign-in?next=/runs")
    page.route(f"{service.http_url}/runs", lambda route: route.fulfill(status=204))  # The browser stays where it is.
    page.on("request", lambda request: request.method == "POST" and bodies.append(request.post_data_json))
    page.get_by_label("API key").fill(team.key)
    for _ in range(2):
        with page.expect_event("requestfailed"):
            page.keyboard.press("Enter")
    assert bodies[0]["request_id"] == bodies[1]["request_id"]


def test_a_form_and_a_filter_that_are_used_before_the_scripts_arrive_still_work(open_page, team):
    team.new_run("wanted"), team.new_run("other")
    page, held = open_page(None), []
    page.route("**/static/app.js", lambda route: held.append(route))
    page.goto("/runs", wait_until="commit")
    page.get_by_label("API key").fill(team.key)
    page.keyboard.press("Enter")
    held.pop().continue_()
    page.get_by_label("Search").fill("wanted")
    held.pop().continue_()
    expect(page.get_by_text("1 found")).to_be_visible()
