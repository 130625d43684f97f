"""Comparing two models, voting and exporting the votes."""

import json

from playwright.sync_api import expect

from tests.support.commands import read_rows, tinsmith_command
from tests.support.pages import MARKUP, compare, in_both_modes
from tests.support.services import train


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


@in_both_modes
def test_the_order_is_random_and_a_vote_is_blind_and_final(service, visitor, team):
    path = train(team.new_run("candidate"), range(3)).save_weights_for_sampler("best").result().path
    browser, second = visitor(team.key), visitor(service.new_key(team.name))
    pairs = [compare(browser, path, team.model, prompt=f"Tin {n}").json()["go"] for n in range(24)]
    for pair in pairs:
        browser.send_form(pair, rater="one", choice="a")
    pair = next(pair for pair in pairs if "preferred" in browser.get(pair).text)
    assert browser.send_form(pair, rater="one", choice="b").status_code == 409
    assert "each rater needs a key" in browser.send_form(pair, rater="another", choice="a").text
    assert "Hidden until you vote" in second.get(pair).text
    assert second.send_form(pair, rater="two").status_code == 200
    assert second.send_form(pair, rater="two", choice="a").status_code == 409
    votes = [json.loads(line) for line in second.get("/playground/preferences.jsonl").text.splitlines()]
    assert {(vote["rater"], vote["model_a"]) for vote in votes} == {("one", path), ("one", team.model)}
    same = compare(browser, team.model, temperature=0).json()["go"]
    assert "neither can be preferred" in browser.send_form(same, rater="one", choice="a").text
