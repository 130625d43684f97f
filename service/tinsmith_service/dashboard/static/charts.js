// Brings each figure of templates/chart.html to life once it is in sight: its points, cursor, zoom and notes.

import { CLOCK, STEPS } from "./axes.js";
import { Plot } from "./plot.js";
import { Curve, least, middle, smoothed } from "./points.js";
import { Readout } from "./readout.js";

const ALL = [0, Infinity];
const MOVES = { ArrowLeft: -1, ArrowRight: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity };
const ZOOMS = { "+": 1 / 3, "=": 1 / 3, "-": 3, Escape: Infinity };

const charts = new Map();
const inSight = new IntersectionObserver(
  (entries) => entries.forEach((entry) => charts.get(entry.target)?.seen(entry.isIntersecting)),
  { rootMargin: "50px" },
);

export function drawCharts() {
  for (const [figure, chart] of charts) if (!figure.isConnected) chart.close();
  for (const figure of document.querySelectorAll("figure.chart")) {
    if (!charts.has(figure)) charts.set(figure, figure.dataset.sources ? new Curves(figure) : new Throughput(figure));
    charts.get(figure).update();
  }
}

export function redrawCharts() {
  for (const chart of charts.values()) if (chart.lines) chart.draw();
}

document.addEventListener("input", ({ target }) => target.matches("#smoothing, #log-scale") && redrawCharts());

/** A subclass's `draw` sets `lines`, each `{label, title, colour, points}`, and `scene` for the plot, and calls `show`. */
class Chart {
  /** A position on the horizontal axis. Each line shows its nearest point. */
  cursor = null;

  constructor(figure, kind, onSelect) {
    Object.assign(this, { figure, kind, box: figure.querySelector(".plot"), readout: new Readout(figure) });
    this.plot = new Plot(this.box, kind, onSelect);
    for (const type of ["pointerdown", "pointermove"]) {
      this.box.addEventListener(type, (event) => this.points.length && this.moveTo(middle(this.plot.pointAt(event))));
    }
    // A finger leaves when it is lifted, and only then can the values be read.
    this.box.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && this.moveTo(null));
    this.box.addEventListener("blur", () => this.moveTo(null));
    this.box.addEventListener("keydown", (event) => {
      const isPlain = !(event.altKey || event.ctrlKey || event.metaKey);
      if (isPlain && this.pressed(event.key)) event.preventDefault();
    });
    inSight.observe(figure);
  }

  get points() {
    return this.lines?.flatMap((line) => line.points) ?? [];
  }

  seen(visible) {
    this.visible = visible;
    this.update();
  }

  close() {
    this.plot.close();
    inSight.unobserve(this.figure);
    charts.delete(this.figure);
  }

  /** Returns whether the key means something here. */
  pressed(key) {
    const position = this.points.length ? this.positionFor(key) : undefined;
    if (position === undefined) return false;
    this.moveTo(position);
    this.readout.say(this.readout.text);
    return true;
  }

  positionFor(key) {
    if (key === "ArrowUp") return middle(least(this.points, (point) => -point.high));
    if (key === "ArrowDown") return middle(least(this.points, (point) => point.low));
    if (!(key in MOVES)) return undefined;
    const stops = [...new Set(this.points.map(middle))].sort((a, b) => a - b);
    const at = this.cursor === null ? stops.length : stops.indexOf(least(stops, (stop) => Math.abs(stop - this.cursor)));
    return stops[Math.min(Math.max(at + MOVES[key], 0), stops.length - 1)];
  }

  moveTo(position) {
    if (position === this.cursor) return;
    this.cursor = position;
    this.show();
  }

  show() {
    const nearest = ({ points }) => least(points, (point) => Math.abs(middle(point) - this.cursor));
    const marks = this.cursor === null ? [] : this.lines.map(nearest);
    this.plot.show({ ...this.scene, lines: this.lines, cursor: this.cursor, marks });
    const value = this.cursor === null ? "latest" : marks.some((point) => point?.count > 1) ? "mean" : "value";
    const heads = [this.figure.dataset.unit, value, ...(this.scene.smoothing ? ["smoothed"] : []), "min", "max"];
    const rows = this.lines.map((line, index) => ({ ...line, cells: this.cells(line, marks[index]) }));
    this.readout.show(heads, rows);
  }

  /** Of the point at the cursor. Without one, of the line's latest value and its extremes in the range that is shown. */
  cells({ points, latest }, mark) {
    const format = (value) => (Number.isFinite(value) ? this.plot.y.format(value) : "");
    const point = mark ?? latest;
    const bounds = extent(extremes(mark ? [mark].filter(({ count }) => count > 1) : points));
    const trend = mark ?? points.find(({ last }) => last >= latest.last);
    const positions = [...new Set([point.first, point.last])].map(this.kind.format).join("–");
    return [positions, ...[point.mean, ...(this.scene.smoothing ? [trend?.value] : []), ...bounds].map(format)];
  }

  /** The colours are those of the swatches in charts.css. */
  colour(index) {
    return getComputedStyle(this.box).getPropertyValue(`--c${index}`);
  }
}

class Throughput extends Chart {
  constructor(figure) {
    super(figure, CLOCK);
  }

  update() {
    if (this.visible) this.draw();
  }

  draw() {
    const rows = JSON.parse(this.figure.dataset.rates);
    this.lines = this.figure.dataset.labels.split(" ").map((label, index) => {
      const points = rows.map(([time, ...rates]) => single(time, rates[index]));
      return { label, title: "", colour: this.colour(index), points, latest: points.at(-1) };
    });
    this.scene = { range: [rows[0][0], rows.at(-1)[0]], extent: [0, Math.max(...extremes(this.points), 1)] };
    this.box.ariaLabel = `From ${this.scene.range.map(CLOCK.format).join(" to ")}`;
    this.show();
  }
}

class Curves extends Chart {
  /** By URL. */
  curves = new Map();
  zoom = ALL;

  constructor(figure) {
    super(figure, STEPS, (range) => this.zoomTo(range));
    this.box.addEventListener("dblclick", () => this.zoomBy(Infinity));
    for (const button of figure.querySelectorAll("[data-key]")) {
      // The chart keeps the focus, and with it the cursor at which to zoom.
      button.addEventListener("mousedown", (event) => event.preventDefault());
      button.addEventListener("click", () => {
        this.box.focus({ preventScroll: true });
        this.pressed(button.dataset.key);
      });
    }
  }

  /** After a failure, the page's next refresh tries again. */
  async update() {
    // Back and Forward change the controls without an input event.
    const wanted = () => [this.figure.dataset.sources, this.zoom, Object.values(controls())].join();
    if (!this.visible || this.fetching || wanted() === this.drawn) return;
    const [asked, sources, zoom] = [wanted(), JSON.parse(this.figure.dataset.sources), this.zoom];
    for (const { url } of sources) if (!this.curves.has(url)) this.curves.set(url, new Curve());
    this.fetching = true;
    const outcomes = await Promise.allSettled(sources.map((source) => this.curves.get(source.url).update(source, zoom)));
    const failed = outcomes.some(({ status }) => status === "rejected");
    Object.assign(this, { sources, fetching: false, drawn: failed ? null : asked });
    if (!this.figure.isConnected) return;
    this.note("failed", failed && "The points could not be loaded, so some may be missing. Trying again.");
    if (zoom === this.zoom) this.draw();
    if (asked !== wanted()) this.update();
  }

  pressed(key) {
    if (!(key in ZOOMS && this.lines)) return super.pressed(key);
    this.zoomBy(ZOOMS[key]);
    return true;
  }

  get lastStep() {
    return Math.max(...this.sources.map(({ step }) => step));
  }

  /** Around the cursor, or else the latest step if it is in sight, or else the middle. */
  zoomBy(factor) {
    if (factor === Infinity) return this.zoomTo(ALL);
    const range = this.zoom === ALL ? this.scene.range : [this.zoom[0], Math.min(this.zoom[1], this.lastStep)];
    const centre = this.cursor ?? (this.zoom[1] < Infinity ? (range[0] + range[1]) / 2 : range[1]);
    const room = factor > 1 ? 1 : 0; // So that the narrowest range can grow at both ends.
    this.zoomTo([centre - factor * (centre - range[0]) - room, centre + factor * (range[1] - centre) + room]);
  }

  /** A range that reaches the latest step stays open, and follows the run. */
  zoomTo([start, end]) {
    [start, end] = [Math.max(Math.floor(start), 0), Math.max(Math.ceil(end), 1)];
    const follows = !this.sources || end >= this.lastStep;
    this.zoom = follows && start <= (this.firstStep ?? 0) ? ALL : [start, follows ? Infinity : end];
    this.readout.say(this.zoom === ALL ? "Showing all" : `Showing ${start} to ${follows ? "the latest" : end}`);
    this.update();
  }

  draw() {
    const { smoothing, wantsLog } = controls();
    const [start, end] = this.zoom;
    this.lines = this.sources.map(({ url, label, title, colour, step, value }) => {
      const points = this.curves.get(url).points.filter(({ first, last }) => start <= first && last <= end);
      return { label, title, colour: this.colour(colour), points: smoothed(points, smoothing), latest: single(step, value) };
    });
    const points = this.points;
    const last = Math.max(this.lastStep, ...this.lines.map((line) => line.points.at(-1)?.last ?? 0));
    if (this.zoom === ALL) this.firstStep = least(points, (point) => point.first)?.first ?? 0;
    const range = [this.zoom === ALL ? this.firstStep : start, Math.min(end, last)];
    const values = points.flatMap(({ low, mean, value, high }) => [low, mean, value, high]);
    const positive = values.filter((value) => value > 0);
    const log = wantsLog && positive.length > 0;
    this.scene = { range, smoothing, log, extent: extent(log ? positive : values.length ? values : [0, 1]) };
    this.show();

    const { unit } = this.figure.dataset;
    const count = points.reduce((sum, point) => sum + point.count, 0);
    this.box.ariaLabel = `${count} points, up to ${unit} ${range[1]}`;
    const [from, to, latest] = [...range, last].map(STEPS.format);
    const zoomed = end < Infinity ? `to ${to}. The latest is ${latest}.` : "to the latest.";
    this.note("zoomed", this.zoom !== ALL && `Zoomed in on ${unit}s ${from} ${zoomed}`);
    const hidden = log ? "Log scale hides values of 0 or less. Notches mark them." : "No value is above 0, so the scale is linear.";
    this.note("log", wantsLog && positive.length < values.length && hidden);
  }

  note(name, text) {
    const note = this.figure.querySelector(`.note.${name}`);
    note.hidden = !text;
    if (text && note.firstElementChild.textContent !== text) note.firstElementChild.textContent = text;
  }
}

function controls() {
  const [slider, box] = ["smoothing", "log-scale"].map((id) => document.getElementById(id));
  return { smoothing: Number(slider.value), wantsLog: box.checked };
}

function single(position, value) {
  return { first: position, last: position, count: 1, mean: value, low: value, high: value, value };
}

const extremes = (points) => points.flatMap(({ low, high }) => [low, high]);
const extent = (values) => [least(values, (value) => value), least(values, (value) => -value)];
