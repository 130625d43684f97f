"""Curves, and the charts that draw them."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.pages import in_both_modes, plot
from tests.support.services import train
from tinsmith.v1.logs_pb2 import LogMetricsRequest

pytestmark = pytest.mark.slow

BLUE, ORANGE = (0x3B, 0x76, 0xE8), (0xE8, 0x83, 0x3A)

SPY_ON_LABELS = """{
  const { clearRect, fillText } = CanvasRenderingContext2D.prototype;
  CanvasRenderingContext2D.prototype.clearRect = function (...rest) {
    this.canvas.labels = { center: [], right: [] };
    clearRect.apply(this, rest);
  };
  CanvasRenderingContext2D.prototype.fillText = function (text, x, ...rest) {
    const { width } = this.measureText(text);
    const left = x - (this.textAlign === "right" ? width : width / 2);
    this.canvas.labels[this.textAlign].push(left >= 0 && left + width <= this.canvas.width ? text : "cut off");
    fillText.call(this, text, x, ...rest);
  };
}"""

HAS_INK = """(box, [colour, left, right, top, bottom]) => {
  const canvas = box.querySelector("canvas");
  const [area, whole] = [box.querySelector(".u-over"), canvas].map((each) => each.getBoundingClientRect());
  const corner = [area.x - whole.x + left * area.width, area.y - whole.y + top * area.height];
  const size = [(right - left) * area.width, (bottom - top) * area.height];
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const { data } = copy.getImageData(...corner, ...size);
  const near = (at) => colour.every((part, index) => Math.abs(data[at + index] - part) < 12);
  return data.some((alpha, at) => at % 4 === 3 && alpha > 200 && near(at - 3));
}"""


def logged(service, team, name, **curves):
    """A new run. Each curve maps steps to values."""
    trainer = team.new_run(name)
    points = [{"name": own, "step": at, "value": value} for own in curves for at, value in curves[own].items()]
    with service.raw(team.key) as call:
        for start in range(0, len(points), 1000):
            call("LogMetrics", LogMetricsRequest(run_id=trainer.model_id, metrics=points[start : start + 1000]))
    return trainer


def drawn(page, name):
    (box := plot(page, name)).scroll_into_view_if_needed()
    expect(box).to_have_attribute("aria-label", re.compile("points"))
    return box


def has_ink(box, colour, across=(0, 1), down=(0, 1)):
    """Whether the colour is at full strength anywhere in these shares of the plot, counted from its top left."""
    return box.evaluate(HAS_INK, [colour, *across, *down])


def readout(page, name):
    return page.locator(f"#chart-{name} .readout tbody td")


def test_a_live_run_appears_and_its_curves_grow_without_a_reload(open_page, team):
    page = open_page(team.key)
    expect(page.get_by_text("No run is active")).to_be_visible()
    trainer = team.new_run("climber")
    page.get_by_role("link", name="climber").click()
    expect(page.get_by_text("No curves yet")).to_be_visible()
    page.evaluate("window.neverReloaded = true")
    page.get_by_label("Find a metric").press_sequentially("r")
    for steps in ([1, 2], [3, 4, 5]):
        for step in steps:
            train(trainer, [step]).log_metrics(step, {"reward": step / 10}).result()
        for name, unit in [("reward", "step"), ("service/loss", "update"), ("service/grad_norm", "update")]:
            expect(plot(page, name)).to_have_attribute("aria-label", f"{step} points, up to {unit} {step}")
    trainer.log_metrics(5, {"eval/alarm/parted": 1}).result()
    expect(page.get_by_text("At step 5, the reward rose while the held-out evaluator fell")).to_be_visible()
    expect(page.locator("#operations tbody tr")).to_have_count(10)
    expect(page.get_by_label("Find a metric")).to_have_value("r")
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
    assert merged == [[5 * n, 5 * n + 4, 5, sum(five) / 5, min(five), max(five)] for n, five in enumerate(fives)]
    assert (zoomed, none) == ([[7, 7, 1, 7, 7, 7], [8, 8, 1, 8, 8, 8]], [])


def test_a_spike_keeps_its_height_when_merged_smoothed_and_overlaid(service, open_page, team):
    spiky = logged(service, team, "spiky", loss={step: 50 if step == 901 else 0.5 for step in range(1800)})
    calm = logged(service, team, "calm", loss=dict.fromkeys(range(1800), 1))
    page = open_page(team.key, f"/compare?run={calm.model_id}&run={spiky.model_id}")
    box, values = drawn(page, "loss"), readout(page, "loss")
    assert has_ink(box, ORANGE, across=(0.48, 0.52), down=(0, 0.1)) and not has_ink(box, BLUE, down=(0, 0.8))
    expect(values).to_have_text(["1,799", "1", "1", "1", "1,799", "0.5", "0.5", "50"])

    area = page.locator(".u-over")
    area.hover(position={"x": area.bounding_box()["width"] / 2 + 4, "y": 12})
    bucket = "900\N{EN DASH}902"
    expect(values).to_have_text([bucket, "1", "1", "1", bucket, "17", "0.5", "50"])
    page.get_by_label("Smoothing").fill("0.9")
    expect(values).to_have_text([bucket, "1", "1", "1", "1", bucket, "17", "2.15", "0.5", "50"])
    assert has_ink(box, ORANGE, across=(0.48, 0.52), down=(0, 0.1))


def test_log_scale_says_what_it_hides_and_the_controls_live_in_the_address(service, open_page, team):
    curves = {"mixed": {0: 10, 1: -3, 2: 0, 3: 0.1}, "negative": {0: -1, 1: -2}, "positive": {0: 1, 1: 2}, "x": {0: 1}}
    page = open_page(team.key, f"/runs/{logged(service, team, 'signs', **curves).model_id}?smoothing=much")
    expect(page.get_by_label("Smoothing")).to_have_value("0")
    page.get_by_label("Log scale").check()
    page.get_by_label("Smoothing").fill("0.5")
    page.get_by_label("Find a metric").fill("I")
    expect(page.locator("figure")).to_have_count(3)
    page.reload()
    expect(page.get_by_label("Smoothing")).to_have_value("0.5")
    for name in ("positive", "negative", "mixed"):
        drawn(page, name)
    notes = [re.compile("^Log scale hides values of 0 or less"), "No value is above 0, so the scale is linear."]
    expect(page.locator("figure .note:visible")).to_have_text(notes)
    expect(readout(page, "mixed")).to_have_text(["3", "0.1", "0.32", "-3", "10"])
    page.get_by_label("Log scale").uncheck()
    expect(page.locator("figure .note:visible")).to_have_count(0)

    page.get_by_role("link", name="Timeline").click()
    assert page.url.endswith("?smoothing=0.5&metric=I#operations")
    page.get_by_label("Log scale").check()
    expect(note := page.locator("#chart-mixed .note.log")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Log scale")).not_to_be_checked()
    drawn(page, "mixed")
    expect(note).to_be_hidden()


def test_axis_labels_are_distinct_and_whole_for_any_range(service, open_page, team):
    ranges = {
        "near_one": (1.00001, 1.00004),
        "large": (1e6 + 0.001, 1e6 + 0.004),
        "small": (1.01e-7, 1.04e-7),
        "last_bit": (1.0, 1.0 + 2**-52),
        "flat": (0, 0),
        "wide": (1e-300, 1e300),
        "both_ends": (-1e300, 1e300),
        "tiniest": (5e-324, 1e-323),
    }
    curves = {name: {10**9: low, 10**9 + 9: high} for name, (low, high) in ranges.items()}
    page = open_page(team.key)
    page.context.add_init_script(SPY_ON_LABELS)
    run = logged(service, team, "ranges", **curves).model_id

    def labels(box):
        axes = box.locator("canvas").evaluate("(canvas) => Object.values(canvas.labels)")
        assert all(len(own) == len(set(own)) > 1 and "cut off" not in own for own in axes), axes
        return axes

    for query in ("?scale=log", ""):
        page.goto(f"/runs/{run}{query}")
        found = {name: labels(drawn(page, name)) for name in sorted(ranges)}
        assert "1,000,000.002" in found["large"][1] and "1,000,000,005" in found["large"][0]
    expect(readout(page, "large")).to_have_text(["1,000,000,009", "1,000,000.004", "1,000,000.001", "1,000,000.004"])
    page.goto("/")
    (box := page.locator("#throughput .plot")).scroll_into_view_if_needed()
    box.press("End")
    expect(page.locator("#throughput [aria-live]")).to_contain_text(re.compile(r"^prefill, time [\d:]{8}, value 0;"))
    assert all(re.fullmatch(r"\d\d:\d\d", label) for label in labels(box)[0])


def test_a_line_breaks_at_a_gap_but_not_between_regular_evaluations(service, open_page, team):
    curves = {"holed": dict.fromkeys([*range(30), *range(70, 101)], 1), "sparse": dict.fromkeys([0, 30, 70, 100], 1)}
    page = open_page(team.key, f"/runs/{logged(service, team, 'gaps', **curves).model_id}")
    holed, sparse = drawn(page, "holed"), drawn(page, "sparse")
    assert has_ink(holed, BLUE, across=(0.1, 0.2)) and not has_ink(holed, BLUE, across=(0.35, 0.65))
    assert has_ink(sparse, BLUE, across=(0.35, 0.65))


def test_a_zoomed_chart_says_so_and_goes_on(service, open_page, team):
    trainer = logged(service, team, "zoomed", loss={step: step for step in range(91)})
    page = open_page(team.key, f"/runs/{trainer.model_id}")
    box, note, area = drawn(page, "loss"), page.locator(".note.zoomed"), page.locator(".u-over")
    box.press("+")
    expect(note).to_contain_text("Zoomed in on steps 60 to the latest.")
    trainer.log_metrics(91, {"loss": 91}).result()
    expect(box).to_have_attribute("aria-label", "32 points, up to step 91")

    area.drag_to(area, source_position={"x": 2, "y": 50}, target_position={"x": 100, "y": 50}, steps=4)
    expect(note).to_contain_text(re.compile(r"steps 60 to [67]\d\. The latest is 91\."))
    trainer.log_metrics(92, {"loss": 92}).result()
    expect(note).to_contain_text("The latest is 92.")
    page.get_by_role("button", name="Show all").click()
    expect(box).to_have_attribute("aria-label", "93 points, up to step 92")
    expect(note).to_be_hidden()
    expect(box).to_be_focused()


@in_both_modes
def test_points_that_are_logged_again_or_late_appear(service, open_page, team):
    trainer = logged(service, team, "resumed", loss={1: 1, 2: 2, 3: 3})
    page = open_page(team.key, f"/runs/{trainer.model_id}")
    drawn(page, "loss")
    for step, value, shown in [(2, 9, "3 3 1 9"), (0, -1, "3 3 -1 9"), (3, 4, "3 4 -1 9")]:
        trainer.log_metrics(step, {"loss": value}).result()
        expect(readout(page, "loss")).to_have_text(shown.split())
    with page.expect_request(re.compile("/curves")) as fetch:
        trainer.log_metrics(4, {"loss": 1}).result()
    assert fetch.value.url.endswith("span=4%2C%2Closs"), "a curve that only grows fetches only its new points"


def test_a_chart_says_that_its_points_did_not_load_and_recovers(service, open_page, team):
    trainer, page = logged(service, team, "unlucky", loss={1: 1, 2: 2}), open_page(team.key)
    open_page.refusals.append("503")
    page.route(re.compile("/curves"), lambda route: route.fulfill(status=503))
    page.goto(f"/runs/{trainer.model_id}")
    plot(page, "loss").scroll_into_view_if_needed()
    expect(note := page.get_by_text("The points could not be loaded")).to_be_visible()
    page.unroute_all()
    expect(plot(page, "loss")).to_have_attribute("aria-label", "2 points, up to step 2")
    expect(note).to_be_hidden()


def test_values_are_reached_by_keyboard_and_by_touch(service, open_page, team):
    trainer = logged(service, team, "reach", loss=dict(enumerate([5, 4, 9, 1, 2, 3, 3, 3, 3, 3])))
    page = open_page(team.key, f"/runs/{trainer.model_id}", has_touch=True, viewport={"width": 380, "height": 700})
    box, voice = drawn(page, "loss"), page.locator("#chart-loss [aria-live]")
    page.get_by_label("Find a metric").focus()
    page.keyboard.press("Tab")
    for key, step, value in [("Home", 0, 5), ("ArrowRight", 1, 4), ("ArrowDown", 3, 1), ("ArrowUp", 2, 9)]:
        page.keyboard.press(key)
        expect(voice).to_have_text(f"step {step}, value {value}")
    trainer.log_metrics(10, {"loss": 3}).result()
    expect(box).to_have_attribute("aria-label", "11 points, up to step 10")
    for key, said in [("ArrowLeft", "step 1, value 4"), ("+", "Showing 0 to 4"), ("Escape", "Showing all")]:
        page.keyboard.press(key)
        expect(voice).to_have_text(said)

    expect(box).to_have_attribute("aria-label", "11 points, up to step 10")
    area = page.locator(".u-over")
    area.tap(position={"x": 0.4 * area.bounding_box()["width"], "y": 50})
    expect(readout(page, "loss")).to_have_text(["4", "2", "", ""])
    page.get_by_role("button", name="Zoom in").tap()
    expect(page.locator(".note.zoomed")).to_contain_text("steps 2 to 6.")


def test_a_legend_tells_long_names_apart_in_a_narrow_window(service, open_page, team):
    names = [f"sweep-of-qwen3-8b-on-grade-school-maths-with-grpo-lr-{rate}-and-rank-16" for rate in ("1e-4", "3e-4")]
    query = "&".join(f"run={logged(service, team, name, loss={0: 1}).model_id}" for name in names)
    page = open_page(team.key, f"/compare?{query}", viewport={"width": 380, "height": 700})
    drawn(page, "loss")
    expect(legend := page.locator(".readout tbody th")).to_contain_text(["1e-", "3e-"])
    for label, name in zip(legend.all(), names, strict=True):
        expect(label).to_have_attribute("title", name)
        assert label.evaluate("(cell) => cell.scrollWidth <= cell.clientWidth && cell.clientWidth > 250")
