"""The list of runs, a run's page and the overlay."""

import json
import os
import re
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect
from sqlalchemy import update

import tinsmith
from tests.support.deployment import wait_for
from tests.support.pages import in_both_modes, plot
from tests.support.services import ADAM, batch, train
from tinsmith.recipes import sft
from tinsmith.recipes.jobs import submit
from tinsmith.v1 import runs_pb2
from tinsmith_service.dashboard.run_columns import FACTS, Row
from tinsmith_service.dashboard.run_names import short_names
from tinsmith_store.tables import Run

ROWS = [{"prompt": f"{number}+1?", "completion": str(number + 1)} for number in range(12)]
NARROW = {"width": 380, "height": 700}


def finished(team, name, held_out=(), logged=(), **record):
    trainer = team.new_run(name)
    with trainer.record(name, **record):
        trainer.log_metrics(3, {"loss": 1, **dict(logged), **{f"eval/{k}": v for k, v in dict(held_out).items()}})
    return trainer.model_id


def names(page):
    return page.locator("td.name > a")


def cell(page, run_id, label):
    return page.locator(f'#row-{run_id} [data-label="{label}"]')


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
    expect(page.locator("#errors .badge")).to_have_text("cancelled")
    expect(open_page(team.key, f"/runs/{trainer.model_id}").locator("#errors")).to_contain_text("it was cancelled")
    with pytest.raises(tinsmith.ConflictError, match="was cancelled"):
        trainer.optim_step(ADAM).result()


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
    page.get_by_role("link", name="Overlay selected").click()
    expect(plot(page, "loss")).to_have_attribute("aria-label", "20 points, up to step 19")
    expect(page.locator(".readout")).to_contain_text("long-1")
    page.get_by_label("Log scale").check()
    area = page.locator(".u-over")
    area.drag_to(area, source_position={"x": 5, "y": 50}, target_position={"x": 100, "y": 50}, steps=4)
    expect(plot(page, "loss")).to_have_attribute("aria-label", re.compile(r"^\d points, up to step \d$"))
    area.dblclick()
    expect(plot(page, "loss")).to_have_attribute("aria-label", "20 points, up to step 19")


@in_both_modes
def test_pages_show_a_runs_record_as_text_and_an_operator_no_settings_or_error(service, visitor, team):
    failed, going = team.new_run("old-name"), team.new_run("going")
    with pytest.raises(OSError), failed.record("<b>name", settings={"<b>rate": "<b>hidden"}, planned_steps=9):
        failed.log_metrics(4, {"loss": 1, "eval/loss": 1.25, "eval/<b>other": 7})
        raise OSError("<b>hidden")
    going.record(planned_steps=9)
    going.log_metrics(1, {"loss": 1}).result()
    browser = visitor(team.key)
    listed, page = browser.get("/runs").text, browser.get(f"/runs/{failed.model_id}").text
    for text in listed, page:
        assert "<b>" not in text
        assert all(each in text for each in ("&lt;b&gt;name", "4 of 9", ">failed<", "OSError: &lt;b&gt;hidden", "1.25"))
    assert "&lt;b&gt;rate" in page and "eval/&lt;b&gt;other" in page
    assert listed.count(" left<") == 1 and " left<" in browser.get(f"/runs/{going.model_id}").text
    watched = visitor(service.key).get(f"/runs/{failed.model_id}").text
    assert ">failed<" in watched and "&lt;b&gt;hidden" not in watched


def test_steps_count_the_updates_since_a_reward_and_held_out_reward_ranks_the_runs(open_page, team):
    trainer = team.new_run("baseline only")
    trainer.log_metrics(0, {"reward": 0.25}).result()
    train(trainer, range(30))
    finished(team, "worst", {"reward": 0.1}, {"reward": 1})
    finished(team, "best", {"reward": 0.9}, {"reward": 0.5})
    page = open_page(team.key, "/runs")
    expect(cell(page, trainer.model_id, "Steps")).to_have_text("30")
    expect(cell(page, trainer.model_id, "Last batch's reward")).to_have_text("0.25at step 0")
    page.get_by_role("link", name="Last batch's reward").click()
    expect(names(page)).to_have_text(["worst", "best", "baseline only"])
    expect(page.locator("#caveats")).to_contain_text("does not say which run is best")
    page.get_by_role("link", name="eval/reward").click()
    expect(names(page)).to_have_text(["best", "worst", "baseline only"])
    expect(page.locator("#caveats")).to_be_empty()

    trainer.log_metrics(10, {"eval/reward": 0.5}).result()
    train(trainer, [30])  # Only active runs are on the overview.
    page.goto("/")
    expect(cell(page, trainer.model_id, "Held out")).to_have_text("reward 0.5at step 10")
    expect(cell(page, trainer.model_id, "Last batch")).to_contain_text("reward 0.25at step 0")


def test_a_recipe_that_raises_does_not_look_like_one_that_finished(open_page, team, tmp_path, monkeypatch):
    def config(name):
        return sft.SftConfig(model=team.model, data=ROWS, out=tmp_path / name, steps=2, chat_template=False)

    whole = sft.train(config("whole"), team.client).run_id
    monkeypatch.setattr(sft.SftConfig, "learning_rate_at", lambda self, step, steps: 1e-4 / (2 - step))
    with pytest.raises(ZeroDivisionError):
        sft.train(config("crashed"), team.client)
    page = open_page(team.key, "/runs")
    expect(cell(page, whole, "State")).to_have_text("finished")
    page.get_by_role("combobox", name="State").select_option("failed")
    expect(names(page)).to_have_text(["crashed"])
    expect(page.locator("#runs tbody tr")).to_contain_text(re.compile(r"failed\s+ZeroDivisionError.*1 of 2", re.S))
    names(page).click()
    expect(page.locator("#trouble")).to_contain_text("Failed after step 1: ZeroDivisionError")


@pytest.mark.slow
def test_a_killed_recipe_loses_its_time_left_and_never_looks_finished(service, open_page, team, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    flags = f"--model={team.model}", f"--data={data}", f"--out={tmp_path / 'killed'}", "--no-chat-template"
    command = [sys.executable, "-m", "tinsmith", "train", "sft", *flags, "--steps=1000000"]
    page = open_page(team.key, "/runs")
    row = page.locator("#runs tbody tr")
    environment = os.environ | {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": team.key}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as recipe:
        try:
            expect(row).to_contain_text(re.compile(r"running.* of 1,000,000.* left", re.S))
        finally:
            recipe.kill()

    def pass_time(seconds):
        [run] = team.rest.list_training_runs().result().training_runs
        run_id = run.training_run_id
        wait_for(lambda: not team.rest.get_training_run(run_id).result().pending_operations)
        with service.store.db.write() as session:
            session.execute(update(Run).where(Run.id == run_id).values(last_request_at=time.time() - seconds))
        return run_id

    run_id = pass_time(120)
    expect(row).to_contain_text(re.compile(r"idle\s+No ending; last call 2 min ago"))
    expect(row).not_to_contain_text("left")
    own = open_page(team.key, f"/runs/{run_id}")
    expect(own.locator("#trouble")).to_contain_text("It may have been killed")
    team.rest.release_training_run(run_id).result()  # As housekeeping does after --run-idle-seconds.
    expect(own.locator("h1 .badge")).to_have_text("interrupted")
    expect(cell(page, run_id, "State")).to_contain_text("its client left or fell silent")


@in_both_modes
def test_search_finds_what_runs_are_called_and_not_their_metadatas_keys(open_page, team):
    for name in "alpha", "renamed", "beta":
        team.new_run(name)
    page = open_page(team.key, "/runs")
    page.get_by_label("Search").fill("name")
    expect(names(page)).to_have_text(["renamed"])
    page.get_by_label("Search").fill("a " * 17)
    expect(page.get_by_role("alert")).to_contain_text("the number of words")


@in_both_modes
def test_sorting_spans_the_pages_puts_missing_values_last_and_tells_held_out_sets_apart(open_page, team):
    finished(team, "low", {"loss": 0.5}, held_out_fingerprint="easy", settings={"beta": 0.1})
    team.new_run("unscored")
    for number in range(25):
        finished(team, f"seed-{number}", {"loss": 1 + number}, held_out_fingerprint="hard", settings={"beta": 0.5})
    page = open_page(team.key, "/runs")
    page.get_by_role("link", name="eval/loss").click()
    expect(names(page)).to_have_text(["low", *(f"seed-{number}" for number in range(24))])
    expect(page.locator("#caveats p")).to_contain_text(["2 different held-out sets", "differ in beta"])
    page.get_by_role("link", name="eval/loss").click()
    expect(page.locator("[aria-sort=descending]")).to_have_text("eval/loss")
    page.get_by_role("link", name="Next").click()
    expect(names(page)).to_have_text(["low", "unscored"])
    page.get_by_role("combobox", name="Held-out set").select_option("hard")
    expect(names(page).first).to_have_text("seed-24")
    expect(page.locator("#caveats")).to_be_empty()

    page.set_viewport_size(NARROW)
    expect(page.locator("#runs thead")).to_be_hidden()
    page.get_by_label("Sort by").select_option(label="Run")
    expect(names(page)).to_have_text([f"seed-{number}" for number in range(25)])
    page.get_by_label("Compare seed-24").check()
    expect(page.get_by_role("link", name="Overlay selected")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]


def test_columns_suit_the_runs_and_can_be_chosen_but_an_operator_gets_no_settings(service, open_page, team):
    for beta in 0.3, 1e-5:
        settings = {"beta": beta, "adam": {"eps": "secret-value"}, "rank": 16}
        run_id = finished(team, f"s/{beta}", {"loss": beta, "length": 7}, sweep="s", settings=settings)
    page = open_page(team.key, "/runs")
    heads = page.locator("#runs thead a")
    expect(heads).to_have_text(["Run", "State", "beta", "Steps", "eval/loss", "Started"])
    page.get_by_role("link", name="Choose columns").click()
    for name in "adam.eps", "rank", "eval/length":
        page.get_by_role("checkbox", name=name).check()
    page.get_by_role("checkbox", name="Started").uncheck()
    page.get_by_role("link", name="Close the columns").click()
    page.get_by_role("link", name="beta", exact=True).click()
    page.reload()
    expect(heads).to_have_text(["Run", "State", "beta", "adam.eps", "rank", "Steps", "eval/loss", "eval/length"])
    expect(page.locator("[data-label=beta]")).to_have_text(["1e-05", "0.3"])
    expect(cell(page, run_id, "adam.eps")).to_have_text("secret-value")
    assert cell(page, run_id, "rank").inner_text() == "4", "the adapter's own, as when it came from a checkpoint"

    query = page.url.partition("?")[2] + f"&choosing=1&tenant={team.name}"
    watching = open_page(service.key, f"/runs?{query}")
    expect(cell(watching, run_id, "eval/length")).to_have_text("7")
    assert "secret-value" not in watching.content()


def test_sweeps_pipelines_and_roles_are_groups_and_namesakes_are_not(open_page, team):
    for number in range(9):
        finished(team, f"rates/{number}", {"loss": number}, sweep="rates")
    team.new_run("rates/broken").record(sweep="rates").end("failed")
    finished(team, "chat/sft", recipe="sft")
    finished(team, "chat", recipe="rlhf")
    for role in "policy", "critic":
        finished(team, "ppo", role=role, series="one")
    finished(team, "out"), finished(team, "out")
    page = open_page(team.key, "/runs?sort=eval/loss")
    heads = page.locator(".group-head")
    expect(heads).to_contain_text([re.compile(r"rates sweep\s+1 failed\s*9 finished"), "ppo recipe", "chat pipeline"])
    shown = [*(f"rates/{number}" for number in range(8)), "out", "out", "ppo", "ppo (critic)", "chat", "chat/sft"]
    expect(names(page)).to_have_text(shown)
    page.get_by_role("link", name="Show all 10").click()
    expect(names(page)).to_have_text([*(f"rates/{number}" for number in range(9)), "rates/broken"])
    page.go_back()
    page.get_by_label("No groups").check()
    expect(names(page)).to_have_count(16)
    page.get_by_label("No groups").uncheck()
    page.get_by_role("link", name="Overlay the first 8").click()
    expect(names(page)).to_have_text([f"rates/{number}" for number in range(8)])
    names(page).first.click()
    page.get_by_role("link", name="All runs of rates").click()
    expect(names(page)).to_have_count(10)


def test_a_selection_survives_paging_searching_and_refreshes_and_explains_its_limit(open_page, team):
    trainers = [team.new_run(f"item-{number:02}") for number in range(27)]
    page = open_page(team.key, "/runs")
    bar = page.get_by_role("region", name="Selection")
    page.get_by_label("Compare item-26").check()
    page.get_by_role("link", name="Next").click()
    page.get_by_label("Compare item-00").check()
    page.get_by_label("Search").fill("item-1")
    team.new_run("item-1-late")
    expect(names(page).first).to_have_text("item-1-late")
    for number in range(10, 16):
        page.get_by_label(f"Compare item-{number}").check()
    expect(bar).to_contain_text("8 runs selected. That is the most")
    expect(page.get_by_label("Compare item-16")).to_be_disabled()
    bar.get_by_label("item-10").click()
    expect(page.get_by_label("Compare item-10")).not_to_be_checked()
    team.rest.delete_training_run(trainers[11].model_id).result()
    page.reload()
    expect(bar.locator("label")).to_have_text([*(f"item-{n:02}" for n in (26, 0, 12, 13, 14, 15)), "A deleted run"])
    bar.get_by_role("link", name="Overlay selected").click()
    expect(page.locator("h1")).to_have_text("Overlay of 6 runs")
    page.get_by_role("link", name="Choose runs").click()
    expect(page.get_by_label("Search")).to_have_value("item-1")
    bar.get_by_role("link", name="Clear selection").click()
    expect(bar).to_be_hidden()
    expect(page.locator("#runs :checked")).to_have_count(0)

    page.goto("/compare?" + "&".join(f"run={trainer.model_id}" for trainer in trainers[:9]))
    expect(bar).to_contain_text("at most 8, so remove 1")
    bar.get_by_label("item-08").click()
    expect(names(page)).to_have_count(8)


def test_the_overlay_ranks_runs_beside_the_settings_that_differ_and_keeps_long_names_apart(service, open_page, team):
    start, end = "customer-support-tickets-in-german-2027-with-", "-and-a-cosine-schedule-after-a-long-warm-up"
    ids = [
        finished(team, f"{start}{rate}{end}", {"loss": loss, "accuracy": loss}, settings={"rate": rate, "seed": 5})
        for rate, loss in [(0.001, 0.9), (0.0003, 0.4)]
    ]
    overlay = "/compare?" + "&".join(f"run={run_id}" for run_id in ids)
    page = open_page(team.key, overlay, viewport=NARROW)
    expect(names(page)).to_have_text([f"{start}0.0003{end}", f"{start}0.001{end}"])
    expect(page.locator("[data-label=rate]")).to_have_text(["0.0003", "0.001"])
    expect(page.locator("#results")).not_to_contain_text("seed")
    expect(page.locator(f"#row-{ids[1]} :is(.best, .c1)")).to_have_count(2)
    page.get_by_label("Rank by").select_option("eval/accuracy")
    expect(page.locator(f"#row-{ids[0]} .best")).to_be_visible()
    plot(page, "loss").scroll_into_view_if_needed()
    for rate in "0.001", "0.0003":
        expect(page.locator("figure").first).to_contain_text(f"…2027-with-{rate}-and-…")
    assert page.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]

    prompt = "Answer kindly. " * 4 + "Be {}. " + "Answer truly. " * 4
    other = finished(team, "other", {"loss": 1}, settings={"prompt": prompt.format("brief")}, held_out_fingerprint="b")
    page.goto(f"{overlay}&run={other}")
    expect(page.locator("#setting-prompt td").last).to_have_text(prompt.format("brief"))
    expect(page.locator("#caveats")).to_contain_text("held-out sets differ")
    watching = open_page(service.key, f"{overlay}&run={other}")
    expect(watching.locator("#verdict")).to_contain_text("only a run's own tenant sees them")
    assert "kindly" not in watching.content()


@pytest.mark.parametrize(
    "given",
    [
        ["a-long-common-beginning-" * 3 + end for end in ("1", "2", "12", "")],
        [f"{family}-" + "shared-words-" * 5 + seed for family in ("sft", "dpo") for seed in "01"],
        ["x" * 100 + middle + "x" * 100 for middle in "ab"],
        ["the-very-same-name-" * 4] * 2,
    ],
    ids=["at the end", "two families", "one word", "equal"],
)
@pytest.mark.parametrize("id_", ["run-{:016}", "session-{:016}:train:0", "session-0123456789abcdef:train:{}"])
def test_short_names_are_short_and_distinct(given, id_):
    runs = [runs_pb2.Run(id=id_.format(number), record={"name": name}) for number, name in enumerate(given)]
    labels = short_names(runs)
    assert len(set(labels)) == len(given) and max(map(len, labels)) <= 56
    assert any("·" in label for label in labels) == (len(set(given)) < len(given))


def test_names_sort_by_the_numbers_in_them():
    ordered = [f"rates/rate={rate}_seed={seed}" for rate in (3e-06, 1e-05, 0.0003, 0.001, 2) for seed in (2, 10)]
    rows = [Row(runs_pb2.Run(record={"name": name})) for name in sorted(ordered)]
    assert [row.run.record.name for row in FACTS["name"].sort(rows, reverse=False)] == ordered


@pytest.mark.slow
def test_a_jobs_run_links_to_the_job_for_as_long_as_that_exists(service, open_page, team):
    config = sft.SftConfig(model=team.model, data=ROWS, out="detached", steps=1, chat_template=False)
    job_id, jobs = submit("sft", config, team.client).id, team.client.create_job_client()
    page = open_page(team.key, f"/runs?search={job_id}")
    names(page).click()
    expect(page.get_by_role("link", name="Its job")).to_have_attribute("href", f"/jobs/{job_id}")
    wait_for(lambda: jobs.get(job_id).ended_at)
    jobs.delete(job_id)
    expect(page.get_by_role("link", name="Its job")).to_be_hidden()
