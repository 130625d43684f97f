"""The dashboard in Chromium. The fixture fails a test on any console error or outside request."""

import re

import pytest
from playwright.sync_api import expect

import tinsmith
from tests.support.commands import read_rows, tinsmith_command
from tests.support.services import ADAM, batch, train

MARKUP = '<img src=x onerror=alert(1)>"\'></script><b id="injected">{{7*7}}'


def plot(page, name):
    caption = page.locator("figcaption").get_by_text(name, exact=True)
    return page.locator("figure").filter(has=caption).get_by_role("img")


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


def test_a_live_run_appears_and_its_curves_grow_without_a_reload(open_page, team):
    page = open_page(team.key)
    expect(page.get_by_text("Nothing is running")).to_be_visible()
    trainer = team.new_run("climber")
    page.get_by_role("link", name="climber").click()
    expect(page.get_by_text("No curves yet")).to_be_visible()
    page.evaluate("window.neverReloaded = true")
    page.get_by_label("Find a metric").press_sequentially("half typed")
    for steps in ([1, 2], [3, 4, 5]):
        for step in steps:
            train(trainer, [step]).log_metrics(step, {"reward": step / 10}).result()
        for name in ("reward", "service/loss", "service/grad_norm"):
            expect(plot(page, name)).to_have_attribute("aria-label", f"{step} points, up to step {step}")
    trainer.log_metrics(5, {"eval/alarm/parted": 1}).result()
    expect(page.get_by_text("At step 5, the reward rose while the held-out evaluator fell")).to_be_visible()
    expect(page.locator("#operations tbody tr")).to_have_count(10)
    expect(page.get_by_label("Find a metric")).to_have_value("half typed")
    expect(page.get_by_label("Find a metric")).to_be_focused()
    assert page.evaluate("window.neverReloaded")


def test_cancelling_a_run_ends_its_waiting_work_and_stops_its_client(service, open_page, team):
    trainer = train(team.new_run("doomed"), [0])
    page = open_page(service.key, f"/runs/{trainer.model_id}")
    with service.worker_frozen():
        waiting = trainer.forward_backward(batch(1), "cross_entropy")
        expect(page.locator("#operations .pending")).to_have_count(1)
        page.get_by_role("button", name="Cancel run").click()
        with pytest.raises(tinsmith.RequestCancelledError):
            waiting.result()
    expect(page.locator("h1 .badge")).to_have_text("cancelled")
    expect(page.locator("#errors")).to_contain_text("it was cancelled")
    with pytest.raises(tinsmith.ConflictError, match="was cancelled"):
        trainer.optim_step(ADAM).result()


def test_creating_and_revoking_a_key(service, open_page, team):
    page = open_page(team.key, "/admin/keys")
    page.get_by_label("Name").fill("laptop")
    page.get_by_role("button", name="Create key").click()
    secret, row = page.locator("output code").inner_text(), page.get_by_role("row").filter(has_text="laptop")
    expect(row).to_contain_text("active")
    theirs = open_page(secret)
    row.get_by_role("button", name="Revoke").click()
    expect(row).to_contain_text("revoked")
    expect(theirs.get_by_role("heading", name="Sign in")).to_be_visible()
    with service.client(secret) as client, pytest.raises(tinsmith.AuthenticationError, match="revoked"):
        client.get_server_capabilities()
    page.get_by_role("link", name="Audit log").click()
    expect(page.get_by_role("row").filter(has_text="key.revoke")).to_have_count(1)
    assert secret not in page.content()


def test_an_operator_makes_a_tenant_and_sets_its_quotas(service, client, open_page):
    open_page.refusals.append("400")
    page = open_page(service.key, "/admin/tenants")
    page.get_by_label("New tenant").fill("a b")
    page.keyboard.press("Enter")
    expect(page.locator("#new-tenant output")).to_contain_text("ASCII letters")
    expect(page.get_by_label("New tenant")).to_have_value("a b")
    page.get_by_label("New tenant").fill("0-lab")
    page.keyboard.press("Enter")
    page.get_by_label("open runs of 0-lab").fill("3")
    page.keyboard.press("Enter")
    expect(page.get_by_text("The quotas are saved.")).to_be_visible()
    quotas = {each.name: each.quotas for each in client.create_admin_client().list_tenants().result()}
    assert quotas["0-lab"] == tinsmith.Quotas(open_runs=3)


def test_a_blind_vote_becomes_a_pair_to_train_on(open_page, team, tmp_path):
    path = train(team.new_run("candidate"), range(3)).save_weights_for_sampler("best").result().path
    page = open_page(team.key, f"/runs/{path.split('/')[2]}")
    page.get_by_role("button", name="Download").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="adapter_config.json").click()
    assert '"r": 4' in download.value.path().read_text()
    page.get_by_role("link", name="Try").click()
    page.get_by_label("Prompt").fill(MARKUP)
    page.get_by_label("Most tokens").fill("24")
    page.get_by_label("Temperature").fill("0")  # A random reply may be empty, and then there is no vote.
    page.get_by_role("button", name="Generate").click()
    page.get_by_label("Rater").fill("First rater")
    assert path not in page.locator("#pair").inner_html()
    page.get_by_role("button", name="B is better").click()
    expect(page.locator("#pair")).to_contain_text(path)
    expect(page.locator("#pair .prompt")).to_have_text(MARKUP)
    with page.expect_download() as download:
        page.get_by_role("link", name="Export 1 preference").click()
    download.value.save_as(votes := tmp_path / download.value.suggested_filename)
    [vote] = read_rows(votes)
    assert (vote["rater"], vote["model_b"]) == ("First rater", page.locator(".chosen code").inner_text())
    tinsmith_command(None, "data", "prefs", votes, "--out", tmp_path / "pairs.jsonl")
    [pair] = read_rows(tmp_path / "pairs.jsonl")
    assert (pair["chosen"], pair["rejected"]) == (vote["response_b"], vote["response_a"])


def test_runs_are_searched_paged_overlaid_and_zoomed(open_page, team):
    trainers = [team.new_run(f"{'long' if number < 2 else 'short'}-{number}") for number in range(27)]
    for offset, trainer in enumerate(trainers[:2]):
        for step in range(offset, 20, 2):
            trainer.log_metrics(step, {"loss": 1 / (1 + step)}).result()
    page = open_page(team.key, "/runs")
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_text("26\N{EN DASH}27 of 27")).to_be_visible()
    page.get_by_label("Search").fill("LONG")
    page.keyboard.press("Enter")
    expect(page.get_by_text("2 found")).to_be_visible()
    for name in ("long-0", "long-1"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Overlay selected").click()
    expect(plot(page, "loss")).to_have_attribute("aria-label", "20 points, up to step 19")
    expect(page.locator(".u-legend")).to_contain_text("long-1")
    page.get_by_label("Log scale").check()
    area = page.locator(".u-over")
    area.drag_to(area, source_position={"x": 5, "y": 50}, target_position={"x": 100, "y": 50}, steps=4)
    expect(plot(page, "loss")).to_have_attribute("aria-label", re.compile(r"^\d points, up to step \d$"))
    area.dblclick()
    expect(plot(page, "loss")).to_have_attribute("aria-label", "20 points, up to step 19")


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
