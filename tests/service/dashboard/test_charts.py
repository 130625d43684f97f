"""Curves, and the charts that draw them."""

from playwright.sync_api import expect

from tests.support.pages import in_both_modes, plot
from tests.support.services import train
from tinsmith.v1.logs_pb2 import LogMetricsRequest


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


@in_both_modes
def test_a_long_curve_is_merged_and_keeps_its_spike(service, visitor, team):
    run, values = team.new_run("long").model_id, [1e300 if step == 1234 else float(step) for step in range(3000)]
    with service.raw(team.key) as call:
        for start in range(0, 3000, 1000):
            points = [{"name": "a/b c", "step": at, "value": values[at]} for at in range(start, start + 1000)]
            call("LogMetrics", LogMetricsRequest(run_id=run, metrics=points))
    browser = visitor(team.key)
    merged, zoomed, none = browser.get(f"/runs/{run}/curves", params={"span": [",,a/b c", "7,8,a/b c", ",,x"]}).json()
    fives = [values[at : at + 5] for at in range(0, 3000, 5)]
    assert merged == [[5 * n + 4, sum(five) / 5, min(five), max(five)] for n, five in enumerate(fives)]
    assert (zoomed, none) == ([[7] * 4, [8] * 4], [])
