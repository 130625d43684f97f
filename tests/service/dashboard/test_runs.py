"""The list of runs, a run's page and the overlay."""

import re

import pytest
from playwright.sync_api import expect

import tinsmith
from tests.support.pages import in_both_modes, plot
from tests.support.services import ADAM, batch, train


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
