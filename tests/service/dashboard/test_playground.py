"""Comparing two models, voting, ranking the models and exporting the votes."""

import json
import re
from urllib.parse import urlencode

import httpx
import pytest
from playwright.sync_api import expect

from tests.service.test_disk import disk, fill  # noqa: F401 - a fixture
from tests.support.chats import CALL, assistant, user
from tests.support.commands import read_rows, tinsmith_command
from tests.support.comparisons import store_comparison
from tests.support.pages import MARKUP, compare, in_both_modes
from tests.support.services import Service, train, wait_for
from tinsmith.chat import as_text
from tinsmith.data.votes import read_votes
from tinsmith_service.core.sampling.playground.replies import Reply
from tinsmith_store.tables import Checkpoint

SAME = "Both sides have the same model"


def save(trainer, name):
    return trainer.save_weights_for_sampler(name).result().path


def generate(page, prompt):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#pair .prompt")).to_have_text(prompt)
    page.wait_for_load_state()


def settings_on(page):
    return page.locator("#ask [data-view] [name]").evaluate_all("fields => fields.map((field) => field.value)")


def tokens_used(client):
    return sum(key.prefill_tokens + key.sampled_tokens for key in client.create_admin_client().get_usage().result())


def open_tokens(service):
    headers = {"Authorization": f"Bearer {service.key}"}
    text = httpx.get(f"{service.http_url}/metrics", headers=headers, trust_env=False).text
    return sum(map(float, re.findall(r"^tinsmith_replica_sample_tokens\S+ (\S+)", text, re.MULTILINE)))


def ready_to_generate(open_page, key, first, second, **options):
    query = urlencode({"first": first, "second": second, "max_tokens": 24, "temperature": 0})
    page = open_page(key, f"/playground?{query}", **options)
    page.get_by_label("Prompt").fill("Tin")
    return page


def set_quotas(service, team, **quotas):
    with service.client() as operator:
        operator.create_admin_client().set_quotas(team.name, **quotas).result()


def exported(browser):
    return [json.loads(line) for line in browser.get("/playground/preferences.jsonl").text.splitlines()]


def download_votes(page, button, folder):
    with page.expect_download() as download:
        page.get_by_role("link", name=button).click()
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def test_a_blind_vote_becomes_a_pair_to_train_on(open_page, team, tmp_path):
    path = save(train(team.new_run("candidate"), range(3)), "best")
    page = open_page(team.key, f"/runs/{path.split('/')[2]}?checkpoints=50")
    expect(page.locator("#checkpoints .empty, #checkpoints .pager span")).to_contain_text(["all on earlier pages"])
    assert "No checkpoints" not in page.content()
    page.locator("#checkpoints").get_by_role("link", name="Previous").click()
    page.get_by_role("button", name="Download").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="adapter_config.json").click()
    assert '"r": 4' in download.value.path().read_text()
    page.get_by_role("link", name="Try").click()
    page.get_by_label("Most tokens").fill("24")
    page.get_by_label("Temperature").fill("0")  # A random reply may be empty, and then there is no vote.
    generate(page, MARKUP)
    assert not re.search("candidate|/best", page.locator("#pair .columns").inner_html())
    page.get_by_role("button", name="B is better").click()
    expect(page.locator("#pair")).to_contain_text(f"candidate {path}")
    [vote] = read_rows(votes := download_votes(page, "Export 1 vote", tmp_path))
    assert vote["model_b"] == page.locator(".chosen code").inner_text()
    tinsmith_command(None, "data", "prefs", votes, "--out", tmp_path / "pairs.jsonl")
    [pair] = read_rows(tmp_path / "pairs.jsonl")
    assert (pair["chosen"], pair["rejected"]) == (vote["response_b"], vote["response_a"])


def test_both_models_and_the_settings_stay_after_try_and_a_vote(service, open_page, visitor, team):
    trainer = train(team.new_run("candidate"), range(3))
    tried, other = save(trainer, "tried"), save(train(team.new_run("rival"), range(3, 6)), "other")
    page = open_page(team.key, f"/runs/{trainer.model_id}")
    page.get_by_role("link", name="Try").click()
    expect(page.get_by_label("The other")).to_have_value(team.model)
    page.get_by_label("The other").fill(other)
    page.get_by_label("Most tokens").fill("24")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Format").select_option("Plain text")
    generate(page, "Tin")
    page.get_by_role("button", name="A is better").click()
    expect(page.locator(".chosen")).to_be_visible()
    generate(page, "Lead")
    page.get_by_role("button", name="A is better").click()
    expect(page.get_by_role("link", name="Export 2 votes")).to_be_visible()
    assert [{vote["model_a"], vote["model_b"]} for vote in exported(visitor(team.key))] == [{tried, other}] * 2
    chosen = [tried, other, "24", "0", "plain"]
    assert settings_on(page) == chosen

    page.get_by_role("navigation", name="Main").get_by_role("link", name="Playground").click()
    expect(page.locator("#pair")).to_have_count(0)
    newcomer = open_page(service.new_key(team.name), "/playground")
    defaults, newest = settings_on(newcomer), save(trainer, "newest")
    for each, expected in (page, chosen), (newcomer, defaults):
        expect(each.locator(f"option[value='{newest}']")).to_be_attached()
        assert settings_on(each) == expected
    assert defaults == ["", team.model, "128", "0.7", "chat"]
    page.get_by_label("One model").fill(newest)
    page.reload()
    assert settings_on(page) == [newest, *chosen[1:]]


def test_one_model_on_both_sides_is_pointed_out_under_any_name_and_stays_possible(open_page, team):
    trainer = train(team.new_run("candidate"), [0])
    path, state = save(trainer, "best"), trainer.save_state("best").result().path
    later, respelled = save(train(trainer, [1]), "later"), path.replace("tinsmith://", "tinker://")
    page = ready_to_generate(open_page, team.key, path, team.model)
    for second, is_same in (state, True), (later, False), (path, True), (team.model, False), (respelled, True):
        page.get_by_label("The other").fill(second)
        expect(page.get_by_text(SAME)).to_be_visible(visible=is_same)
    page.get_by_label("Temperature").fill("1")
    generate(page, "Tin")
    expect(page.locator("#pair")).to_contain_text("One model wrote both replies")


def test_raters_who_share_a_tab_and_a_name_are_told_apart_by_key(service, open_page, team, tmp_path):
    admin = team.client.create_admin_client()
    keys = [admin.create_api_key(name=name).result() for name in ("first", "rater", "Rater")]
    pair, page = store_comparison(service, team.name), open_page(None)
    page.goto("/sign-in")
    for count, (key, side) in enumerate(zip(keys, "ABB", strict=True), 1):
        page.get_by_label("API key").fill(key.key)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Playground").click()
        expect(page.get_by_label("Most tokens")).to_have_value("128")
        page.get_by_label("Most tokens").fill("7")
        page.locator(f"#awaiting a[href^='{pair}']").click()
        expect(page.locator("#vote")).to_contain_text(f"You vote as {key.name}")
        page.get_by_role("button", name=f"{side} is better").click()
        votes = download_votes(page, f"Export {count} vote", tmp_path)
        page.get_by_role("button", name="Sign out").click()
    raters = ["first", f"rater ({keys[1].key_id})", f"Rater ({keys[2].key_id})"]
    assert [(row["rater"], row["rater_key"]) for row in read_rows(votes)] == [
        (rater, key.key_id) for rater, key in zip(raters, keys, strict=True)
    ]
    tinsmith_command(None, "data", "prefs", votes, "--out", tmp_path / "pairs.jsonl")
    [pair] = read_rows(tmp_path / "pairs.jsonl")
    assert (pair["chosen"], pair["votes"], pair["raters"]) == ("Lead.", 2, 3)


@in_both_modes
def test_the_button_counts_the_rows_of_the_export(service, visitor, team):
    browser, second = visitor(team.key), visitor(service.new_key(team.name))
    turned = Reply("Lead."), Reply("Tin.")
    once = store_comparison(service, team.name, prompt="?")
    again = store_comparison(service, team.name, prompt="?", replies=turned)
    for rater, pair in (browser, once), (second, once), (browser, again):
        rater.send_form(pair, choice="a")
    second.send_form(again)
    assert [vote["response_a"] for vote in exported(browser)] == ["Lead.", "Tin."]
    assert "Export 2 votes" in browser.get("/playground").text


def test_a_prompt_that_looks_like_a_chat_is_trained_on_as_the_text_that_it_was(service, visitor, team, tmp_path):
    prompts = ['[{"role": "user", "content": "Tin"}]', '[{"role": "user"}] is refused. Why?', "\n\nHuman: Tin", "null"]
    browser, votes = visitor(team.key), tmp_path / "votes.jsonl"
    for prompt in prompts:
        browser.send_form(store_comparison(service, team.name, prompt=prompt), choice="a")
    votes.write_text(browser.get("/playground/preferences.jsonl").text)
    assert [item.prompt for item in read_votes(votes)] == [[user(prompt)] for prompt in prompts]


@in_both_modes
def test_the_order_is_random_and_a_vote_is_blind_and_final(service, visitor, team):
    path = save(train(team.new_run("candidate"), range(3)), "best")
    browser, second = visitor(team.key), visitor(service.new_key(team.name))
    pairs = [compare(browser, path, team.model, prompt=f"Tin {n}").json()["go"] for n in range(24)]
    assert len({pair.partition("?")[2] for pair in pairs}) == 1, "the address says nothing about the sides"
    pair, *_ = [pair for pair in pairs if browser.send_form(pair, choice="a").is_success]
    assert browser.send_form(pair, choice="b").status_code == 409
    assert "Hidden until you vote" in second.get(pair).text
    assert second.send_form(pair).status_code == 200
    assert second.send_form(pair, choice="a").status_code == 409
    votes = exported(second)
    assert ({vote["model_a"] for vote in votes}, len({vote["rater_key"] for vote in votes})) == ({path, team.model}, 1)
    same = compare(browser, team.model, temperature=0).json()["go"]
    assert "neither can be preferred" in browser.send_form(same, choice="a").text


def test_with_storage_full_generate_is_refused_before_a_token_is_charged(service, open_page, team):
    set_quotas(service, team, storage_bytes=100)
    open_page.refusals.append("429")
    page = ready_to_generate(open_page, team.key, team.model, team.model)
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#ask .refused")).to_contain_text("The quota “Storage” is 100")
    expect(page.get_by_label("Prompt")).to_have_value("Tin")
    assert tokens_used(team.client) == 0


@pytest.mark.slow
def test_on_a_full_disk_generate_is_refused_before_a_token_is_charged(model, disk, open_page):  # noqa: F811
    open_page.refusals.append("503")
    with Service(model, disk / "home") as service, service.client() as client:
        wait_for(lambda: httpx.get(f"{service.http_url}/readyz", trust_env=False).is_success)
        page = ready_to_generate(open_page, service.key, model, model, url=service.http_url)
        fill(disk)
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#ask .refused")).to_contain_text("the disk is full")
        page.close()
        (disk / "filler").unlink()
        assert tokens_used(client) == 0


def test_both_models_and_all_limits_are_checked_before_either_samples(service, visitor, team):
    set_quotas(service, team, tokens_per_day=100)
    browser = visitor(team.key)
    refusals = {
        "there is no checkpoint": {"second": "tinsmith://run-0/weights/none"},
        "unknown base model": {"second": "none"},
        "choose two models": {"second": " "},
        "the prompt is empty": {"prompt": " \n"},
        "“Most tokens” 100000 exceed": {"max_tokens": 100_000},
        "“Most tokens” must be at least 1": {"max_tokens": 0},
        "“Temperature” is nan": {"temperature": "nan"},
        "“Tokens per day” is 100": {"max_tokens": 60},  # Either sample would fit alone.
    }
    for words, changes in refusals.items():
        assert words in compare(browser, team.model, **changes).json()["error"]["message"]
    assert tokens_used(team.client) == 0


@in_both_modes
def test_a_form_that_is_sent_again_is_charged_once(service, visitor, team):
    browser = visitor(team.key)
    first, used = compare(browser, team.model, request_id="1").json(), tokens_used(team.client)
    assert (compare(browser, team.model, request_id="1").json(), tokens_used(team.client)) == (first, used)
    assert compare(browser, team.model, request_id="2").json() != first
    assert tokens_used(team.client) > used > 0


def test_replies_are_kept_though_storage_fills_and_the_browser_leaves_meanwhile(service, open_page, team):
    page = ready_to_generate(open_page, team.key, team.model, team.model)
    with service.worker_frozen():
        page.get_by_role("button", name="Generate").click()
        wait_for(lambda: open_tokens(service))
        set_quotas(service, team, storage_bytes=1)
        page.goto("/playground")
    expect(page.locator("#lists").get_by_role("link", name="Tin", exact=True)).to_be_visible()


def test_a_reply_is_kept_if_the_other_model_fails(service, open_page, visitor, team):
    trainer = team.client.create_lora_training_client(team.model, rank=3)  # Equal weights would share their file.
    path = trainer.save_state("best").result().path
    with service.store.db.read() as session:
        service.overwrite_blob(session.get(Checkpoint, (trainer.model_id, "weights", "best")).blob, b"nonsense")
    assert "is damaged" in compare(visitor(team.key), path).json()["error"]["message"]
    generate(page := ready_to_generate(open_page, team.key, path, team.model), "Tin")
    expect(page.locator(".reply", has_text="This model gave no reply")).to_contain_text("/best")
    expect(page.locator(".reply", has_text=team.model)).to_contain_text("Cut off")
    expect(page.locator("#pair")).to_contain_text("nothing to prefer")


@in_both_modes
def test_all_that_await_a_vote_are_listed_and_the_keyboard_goes_through_them(service, open_page, visitor, team):
    pairs = [store_comparison(service, team.name, prompt=f"Question {n}.") for n in range(12)]
    store_comparison(service, team.name, replies=[Reply("Equal.")] * 2)
    visitor(service.new_key(team.name)).send_form(pairs[0], choice="a")
    page = open_page(team.key, "/playground")
    expect(page.get_by_role("heading", name="Awaiting your vote 12")).to_be_visible()
    page.locator("#awaiting").get_by_role("link", name="Next").click()
    expect(page.locator("#awaiting li a")).to_have_text(["Question 1.", "Question 0."])
    page.get_by_role("link", name="Question 1.").click()
    for number, left in (1, 11), (0, 10), (11, 9):
        expect(page.locator("#pair .prompt:focus")).to_have_text(f"Question {number}.")
        page.wait_for_load_state()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("#verdict")).to_contain_text(f"{left} awaiting your vote")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
    expect(page.locator("#pair .prompt")).to_have_text("Question 10.")
    expect(page.locator("#voted li p")).to_have_text(["Nothing to prefer", *["You preferred alpha"] * 3])


@in_both_modes
def test_the_ranking_follows_the_votes_and_says_what_they_leave_open(service, open_page, visitor, team):
    browser, second = visitor(team.key), visitor(service.new_key(team.name))
    games = [("strong", "weak", "a"), ("weak", "strong", "b")] * 6 + [("x", "y", "tie"), ("self", "self", "a")]
    for a, b, choice in games:
        browser.send_form(store_comparison(service, team.name, a, b), choice=choice)
    page = open_page(team.key, "/playground")
    expect(ranking := page.locator("#ranking")).to_contain_text("No comparison links these 2 groups")
    expect(ranking).to_contain_text("1 comparison of a model with itself is exported, but not ranked")
    expect(ranking.locator("td.name")).to_have_text(["strong", "weak", "x", "y"])
    expect(ranking.locator("[data-label=Rank]")).to_have_text(["1", "2", "1–2", "1–2"])  # noqa: RUF001
    expect(ranking.locator("td.interval").first).to_contain_text("or more, since it won every vote")

    link = store_comparison(service, team.name, "weak", "x")
    browser.send_form(link, choice="a"), second.send_form(link, choice="tie")
    expect(ranking).not_to_contain_text("No comparison links")
    weak = ranking.get_by_role("row").filter(has_text="weak")
    expect(weak.locator("[data-label=Comparisons], [data-label^=Votes]")).to_have_text(["13", "1 · 1 · 12"])
    # From scikit-learn's logistic regression, with the two votes on the link sharing one point.
    expect(ranking.locator("[data-label=Rating]")).to_have_text(["+369", "−67", "−136", "−165"])  # noqa: RUF001
    assert "Nothing to rank yet" in visitor(service.new_key("bystander")).get("/playground").text


def test_a_later_save_under_one_path_is_ranked_as_another_model(visitor, team):
    trainer, browser = team.new_run("candidate"), visitor(team.key)
    for seeds in range(3), range(3, 6):
        path = train(trainer, seeds).save_state("latest", overwrite=True).result().path
        browser.send_form(compare(browser, path, team.model, temperature=0).json()["go"], choice="tie")
    assert len(set(re.findall(r"As saved by operation \d+", browser.get("/playground").text))) == 2


def test_before_the_vote_no_page_depends_on_which_model_is_on_which_side(service, visitor, team):
    def seen_if(a, b):
        """Another key has preferred alpha."""
        tenant = f"{team.name}-{a}"
        blind, second = (visitor(service.new_key(tenant)) for _ in range(2))
        second.send_form(pair := store_comparison(service, tenant, a, b, "?"), choice="ab"[b == "alpha"])
        text = blind.get(pair).text + blind.get("/playground").text
        return re.sub(f"<time.*?</time>|[0-9a-f]{{16,}}|{tenant}", "", text)

    page = seen_if("alpha", "beta")
    assert page == seen_if("beta", "alpha")
    assert "won every vote" in page


def test_reasoning_calls_and_a_cut_show_as_such_and_the_buttons_stay_in_sight(service, open_page, team):
    messages = assistant("Pewter.\n" * 80, reasoning_content=MARKUP), assistant("", tool_calls=[CALL])
    replies = [Reply(as_text(message), message, truncated=message is messages[0]) for message in messages]
    pair = store_comparison(service, team.name, "org/" + "long-name" * 9, replies=replies)
    page = open_page(team.key, pair, viewport={"width": 380, "height": 700})
    expect(page.locator("#reply-a details")).to_have_text(f"Reasoning{MARKUP}")
    expect(page.locator("#reply-b .call code")).to_have_text(["stock", "part", "rivet"])
    expect(page.locator(".reply", has_text="Cut off: the reply reached “Most tokens”")).to_have_id("reply-a")
    expect(button := page.get_by_role("button", name="A is better")).to_be_in_viewport()
    button.click()
    expect(page.locator("#ranking tbody tr")).to_have_count(2)
    assert page.evaluate("document.documentElement.scrollWidth") == 380
