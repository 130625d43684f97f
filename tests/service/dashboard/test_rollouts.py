"""What a run's model wrote."""

import re

import pytest
from playwright.sync_api import expect

import tinsmith
from tests.support.chats import TOOLS, assistant, tool, user
from tests.support.pages import MARKUP, in_both_modes
from tests.support.templates import sampled, tokenizer_for
from tinsmith.chat import Renderer, read_messages
from tinsmith.chat.segments import of_prompt, of_sample, of_turn

pytestmark = pytest.mark.slow


@in_both_modes
def test_rollouts_are_paged_in_whole_groups(visitor, team):
    trainer, browser = team.new_run("groups"), visitor(team.key)
    interleaved = [tinsmith.Rollout([("action", "?")], n >= 72, group=str(n % 8)) for n in range(80)]
    unnamed = [tinsmith.Rollout([("context", prompt), ("action", "?")], n) for n, prompt in enumerate("abac")]
    for step, rollouts in enumerate([interleaved, unnamed]):
        trainer.log_rollouts(step, rollouts).result()

    def shown(**query):
        page = browser.get(f"/runs/{trainer.model_id}/rollouts", params=query).text
        return re.findall(r"mean reward ([\d.]+)", page), page.count("<article")

    assert [shown(step=0), shown(step=0, offset=6), shown()] == [(["0.1"] * 6, 60), (["0.1"] * 2, 20), (["1"], 4)]
    trainer.log_rollouts(1, [tinsmith.Rollout([("context", "b"), ("action", "!")], 5)]).result()
    assert (shown(), shown(step=2)) == ((["1", "3"], 5), ([], 0)), "a step that has grown is grouped anew"


@pytest.mark.parametrize("family", ["qwen3_5_think", "gptoss", "gemma4"])
def test_calls_results_and_reasoning_show_as_such(open_page, team, family):
    renderer, trainer = Renderer(tokenizer_for(family)), team.new_run("agent")
    call = {"name": "stock", "arguments": {"part": "tin\nrivet", "count": 2}}
    asked = [user("How many?"), assistant("", tool_calls=[call]), tool("Ask again")]
    reader, prompt = renderer.reader(asked, TOOLS), of_prompt(read_messages(asked))
    whole = sampled(renderer, asked, assistant("", reasoning_content="I must look.", tool_calls=[call]), TOOLS)
    written = renderer.vocabulary.decode(whole)
    cut = renderer.vocabulary.encode(written[: written.index("rivet") + 3])
    rollouts = [
        tinsmith.Rollout([*prompt, *of_sample(reader, whole), *of_turn(tool(MARKUP))], 1),
        tinsmith.Rollout([*prompt, *of_sample(reader, cut)], 0),
    ]
    trainer.log_rollouts(1, rollouts).result()

    page = open_page(team.key, f"/runs/{trainer.model_id}/rollouts")
    expect(page.locator(".prompt .part > small")).to_have_text(["Tool call in the prompt", "Result in the prompt"])
    good, malformed = page.locator("article").all()
    expect(good.locator(".tool_call strong")).to_have_text("stock")
    names, values = (good.locator(f".tool_call {tag}").all_inner_texts() for tag in ("dt", "dd"))
    assert dict(zip(names, values, strict=True)) == {"part": '"tin\nrivet"', "count": "2"}
    expect(good.locator(".tool_result p")).to_have_text(MARKUP)
    expect(good.locator(".action")).to_have_count(0)
    expect(thought := good.locator(".reasoning p")).to_be_hidden()
    good.get_by_text("Reasoning").click()
    good.get_by_text("As written").click()
    expect(thought).to_have_text("I must look.", use_inner_text=True)
    expect(good.locator(".verbatim p")).to_have_text(written, use_inner_text=True)
    expect(malformed.locator(".tool_call")).to_have_count(0)
    expect(malformed.locator(".action")).to_contain_text(re.compile("stock.*riv$", re.S))
    page.get_by_label("Open all reasoning").check()
    expect(malformed.locator(".reasoning p")).to_be_visible()


def test_whatever_a_client_logs_is_shown(open_page, team):
    calls = ["stock(", '{"name": "a", "arguments": {}, "note": 1}', '{"name": "\\ud800", "arguments": {}}', "[" * 9999]
    old = [("context", "Tin?"), ("action", "<think>Hm.</think>Sn"), ("env_output", "Yes"), ("judge", "Fine")]
    trainer = team.new_run("odd")
    trainer.log_rollouts(0, [tinsmith.Rollout([*old, *(("tool_call", text) for text in calls)])]).result()
    page = open_page(team.key, f"/runs/{trainer.model_id}/rollouts")
    expect(page.locator("article p")).to_have_text(["Tin?<think>Hm.</think>SnYes", "Fine", *calls])
    expect(page.locator("article .other small")).to_have_text("judge")


def test_the_step_lives_in_the_address(open_page, team):
    trainer = team.new_run("stepping")

    def log(step):
        trainer.log_rollouts(step, [tinsmith.Rollout([("reasoning", f"Thought {step}")])]).result()

    for step in (0, 5):
        log(step)
    page = open_page(team.key, f"/runs/{trainer.model_id}/rollouts?reasoning=open")
    field, thought = page.get_by_label("Go to step"), page.locator(".reasoning p:visible")
    page.get_by_role("link", name="Stay on this step").click()
    expect(field).to_have_value("5")
    log(7)
    expect(page.get_by_role("link", name="Later")).to_be_visible()
    expect(thought).to_have_text("Thought 5")
    field.fill("7")
    expect(thought).to_have_text("Thought 7")
    for step in (5, 0):
        page.get_by_role("link", name="Earlier").click()
        expect(thought).to_have_text(f"Thought {step}")
        expect(field).to_have_value(str(step))
    page.go_back()
    expect(thought).to_have_text("Thought 5")
    field.fill("-1")
    expect(page.get_by_text("A step is a whole number")).to_be_visible()
    field.fill("5")
    page.get_by_role("link", name="Follow the latest").click()
    expect(field).to_have_value("")
    log(8)
    expect(thought).to_have_text("Thought 8")
    assert page.url.endswith("/rollouts?reasoning=open")
