// Paints lines on a canvas. uPlot lays out the axes and handles dragging; both of its scales run from 0 to 1.

import { positionAxis, valueAxis, widest } from "./axes.js";
import { least, middle, stretches } from "./points.js";

const HEIGHT = 180;
const FONT = "11px system-ui, sans-serif";
const FAINT = 0.35;
const MOST_DOTS = 40;
// Within this distance, the pointer takes the point whose extremes are nearest, so that a thin spike is easy to hit.
const REACH_PX = 8;

export class Plot {
  /** `kind` is the horizontal axis's. `onSelect` gets the range that the mouse was dragged over, if it can be. */
  constructor(box, kind, onSelect) {
    Object.assign(this, { box, kind, onSelect });
    this.resizes = new ResizeObserver(() => this.scene && this.show(this.scene));
    this.resizes.observe(box);
  }

  get size() {
    return { width: this.box.clientWidth, height: HEIGHT };
  }

  get ink() {
    return getComputedStyle(this.box).color;
  }

  /** Each line is `{colour, points}`. `extent` is the range of the values, and `marks` has each line's point at the `cursor`. */
  show(scene) {
    this.scene = scene;
    this.y = valueAxis(scene.extent, scene.log);
    // A label at either end of the horizontal axis hangs over it by half.
    this.right = Math.max(10, widest(this.kind.labels(scene.range)) / 2);
    this.left = Math.max(36, widest(this.y.labels) + 8, this.right);
    this.x = positionAxis(this.kind, scene.range, this.size.width - this.left - this.right);
    this.uplot ??= this.create();
    this.uplot.setSize(this.size); // It lays the axes out again, and paints.
  }

  close() {
    this.uplot?.destroy();
    this.resizes.disconnect();
  }

  /** The point that a pointer event aims at. */
  pointAt({ clientX, clientY }) {
    const { left, bottom, width, height } = this.uplot.over.getBoundingClientRect();
    const [x, y] = [clientX - left, bottom - clientY];
    const level = (value) => height * (this.y.place(value) || 0);
    const cost = (point) => {
      const across = Math.abs(width * this.x.place(middle(point)) - x);
      const apart = Math.max(level(point.low) - y, y - level(point.high), 0);
      return across + (across < REACH_PX ? apart : height);
    };
    return least(this.scene.lines.flatMap((line) => line.points), cost);
  }

  create() {
    const axis = { stroke: () => this.ink, grid: { stroke: "#8883", width: 1 }, ticks: { show: false }, font: FONT, gap: 4, space: 1 };
    const ticks = (name) => ({ splits: () => this[name].ticks.map(this[name].place), values: () => this[name].labels });
    const options = {
      ...this.size,
      padding: [8, () => this.right, 0, 0],
      scales: { x: { time: false, range: [0, 1] }, y: { range: [0, 1] } },
      axes: [
        { ...axis, ...ticks("x"), size: 24 },
        { ...axis, ...ticks("y"), size: () => this.left },
      ],
      series: [{}, { paths: () => null, points: { show: false } }],
      legend: { show: false },
      cursor: { x: false, y: false, points: { show: false }, drag: { x: Boolean(this.onSelect), setScale: false } },
      hooks: { draw: [() => this.paint()], setSelect: [() => this.selected()] },
    };
    return new uPlot(options, [[0, 1], [0, 1]], this.box);
  }

  selected() {
    const { left, width } = this.uplot.select;
    if (width < 5) return;
    this.uplot.setSelect({ width: 0 }, false);
    const [start, end] = this.scene.range;
    this.onSelect([left, left + width].map((edge) => start + (end - start) * this.uplot.posToVal(edge, "x")));
  }

  paint() {
    const { lines, cursor, marks, smoothing } = this.scene;
    const pen = new Pen(this.uplot, this.x, this.y);
    // Grey, or it would look like a spike.
    pen.use(this.ink, FAINT).uprights(cursor === null ? [] : [cursor], HEIGHT);
    for (const { colour, points } of lines) {
      pen.use(colour, FAINT).bars(points.filter((point) => point.count > 1));
      if (smoothing) pen.line(points, "mean", 1);
    }
    for (const [index, { colour, points }] of lines.entries()) {
      pen.use(colour, 1).line(points, "value", 1.75);
      pen.uprights(points.filter((point) => isNaN(this.y.place(point.low))).map(middle), 5);
      if (smoothing || points.some((point) => point.count > 1)) {
        pen.dot(least(points, (point) => point.low), "low", 2.5);
        pen.dot(least(points, (point) => -point.high), "high", 2.5);
      }
      pen.dot(marks[index], "value", 4);
    }
    pen.lift();
  }
}

/** Draws points in the axes' units. Widths are in CSS pixels. The canvas skips whatever has no place on a log scale. */
class Pen {
  constructor({ ctx, bbox }, x, y) {
    Object.assign(this, { ctx, bottom: bbox.top + bbox.height });
    this.x = (position) => bbox.left + bbox.width * x.place(position);
    this.y = (value) => this.bottom - bbox.height * y.place(value);
    ctx.save();
    ctx.lineJoin = "round";
  }

  use(colour, globalAlpha) {
    Object.assign(this.ctx, { strokeStyle: colour, fillStyle: colour, globalAlpha });
    return this;
  }

  lift() {
    this.ctx.restore();
  }

  line(points, key, width) {
    const path = new Path2D();
    for (const stretch of stretches(points)) {
      const heights = stretch.map((point) => this.y(point[key]));
      for (const [index, point] of stretch.entries()) {
        const begins = isNaN(heights[index - 1]);
        path[begins ? "moveTo" : "lineTo"](this.x(middle(point)), heights[index]);
        if (points.length <= MOST_DOTS || (begins && isNaN(heights[index + 1]))) this.dot(point, key, width + 0.25);
      }
    }
    this.ctx.lineWidth = width * devicePixelRatio;
    this.ctx.stroke(path);
  }

  /** From each point's lowest value to its highest, and wide enough that a lone spike shows. */
  bars(points) {
    const path = new Path2D();
    for (const { first, last, low, high } of points) {
      const [left, top] = [this.x(first) - devicePixelRatio, this.y(high)];
      path.rect(left, top, this.x(last) + devicePixelRatio - left, (this.y(low) || this.bottom) - top);
    }
    this.ctx.fill(path);
  }

  uprights(positions, height) {
    const px = devicePixelRatio;
    for (const position of positions) this.ctx.fillRect(this.x(position) - px / 2, this.bottom, px, -height * px);
  }

  dot(point, key, radius) {
    if (!point) return;
    this.ctx.beginPath();
    this.ctx.arc(this.x(middle(point)), this.y(point[key]), radius * devicePixelRatio, 0, 2 * Math.PI);
    this.ctx.fill();
  }
}
