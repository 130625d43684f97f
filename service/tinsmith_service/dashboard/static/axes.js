// An axis is `{place, ticks, labels}`, where `place` maps a value to its share of the axis, from 0 to 1.
// uPlot's own ticks give up on a tiny range of large values and on very wide log scales, so they are chosen here.

const VALUE_TICKS = 5;
const MARGIN = 1 / 14;
// A double's last digits are noise, so a narrower range is drawn as flat.
const DIGITS = 15;
const FINEST = 1e-12;
const SMALLEST = 1e-300;
const CHARACTER_PX = 7;
const LABEL_GAP_PX = 20;

export const STEPS = {
  increments: Array.from({ length: 19 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat(),
  labels: numerals,
  format: (step) => step.toLocaleString("en"),
};

export const CLOCK = {
  increments: [60, 120, 300, 600],
  labels: (times) => times.map((time) => CLOCK.format(time).slice(0, 5)),
  format: (time) => new Date(time * 1000).toTimeString().slice(0, 8),
};

/** In pixels, at most. */
export const widest = (labels) => CHARACTER_PX * Math.max(0, ...labels.map((label) => label.length));

/** The horizontal axis, of STEPS or CLOCK, with as many labels as fit in `pixels`. */
export function positionAxis(kind, [start, end], pixels) {
  if (start === end) [start, end] = [start - 1, end + 1];
  const place = (position) => (position - start) / (end - start);
  for (const increment of kind.increments) {
    const room = (pixels * increment) / (end - start);
    if (room < 2 * LABEL_GAP_PX || increment < FINEST * end) continue;
    const ticks = multiples(increment, Math.max(start, 0), end);
    const labels = kind.labels(ticks);
    if (widest(labels) + LABEL_GAP_PX < room) return { place, ticks, labels };
  }
  return { place, ticks: [], labels: [] };
}

/** The vertical axis. On a log scale, a value of 0 or less has the place NaN. `format` tells its values apart. */
export function valueAxis([low, high], log) {
  const size = Math.max(Math.abs(low), Math.abs(high));
  if (high - low <= Math.max(FINEST * size, log ? 0 : SMALLEST)) {
    const room = size > SMALLEST ? size / 10 : 1;
    [low, high] = [log && low <= room ? low : low - room, high + room];
  }
  const scaled = log ? (value) => (value > 0 ? Math.log10(value) : NaN) : (value) => value;
  const margin = MARGIN * (scaled(high) - scaled(low));
  const [bottom, top] = [scaled(low) - margin, scaled(high) + margin];
  const ticks = log && high >= 10 * low ? powers(bottom, top) : evenly(log ? [low, high] : [bottom, top]);
  const digits = Math.ceil(Math.log10(size / (high - low))) + 3;
  return {
    place: (value) => (scaled(value) - bottom) / (top - bottom),
    ticks,
    labels: numerals(ticks),
    format: (value) => rounded(value, digits),
  };
}

function evenly([low, high]) {
  const least = Math.max((high - low) / VALUE_TICKS, Number.MIN_VALUE);
  const power = 10 ** Math.floor(Math.log10(least)) || least;
  return multiples(power * [1, 2, 5, 10].find((digit) => digit * power >= 0.9 * least), low, high);
}

/** Ticks between two exponents: powers of ten, and where those are few, also the values between them. */
function powers(bottom, top) {
  const stride = Math.ceil((top - bottom) / (VALUE_TICKS + 1));
  const digits = top - bottom < 2 ? [1, 2, 5] : top - bottom < 3 ? [1, 3] : [1];
  return multiples(stride, Math.floor(bottom), top)
    .flatMap((power) => digits.map((digit) => Number(`${digit}e${power}`)))
    .filter((tick) => bottom <= Math.log10(tick) && Math.log10(tick) <= top);
}

function multiples(increment, low, high) {
  const first = Math.ceil(low / increment);
  return Array.from({ length: Math.floor(high / increment) - first + 1 }, (_, index) => (first + index) * increment);
}

/** Each tick in full, so that no two read alike. Plain numbers give way to a shorter notation only when long. */
function numerals(ticks) {
  return ["standard", "compact", "scientific"]
    .map((notation) => ticks.map((tick) => written(tick, notation, DIGITS)))
    .reduce((best, labels) => (Math.max(widest(labels), 5 * CHARACTER_PX) + CHARACTER_PX < widest(best) ? labels : best));
}

/** To at least four digits, and never with made-up zeros before the point. */
function rounded(value, digits) {
  const size = Math.abs(value);
  const plain = size >= 1e-4 && size < 1e9;
  const least = Math.max(4, digits, plain ? Math.floor(Math.log10(size)) + 1 : 0);
  return written(value, plain ? "standard" : "scientific", Math.min(least, DIGITS));
}

const formats = new Map();

function written(value, notation, maximumSignificantDigits) {
  const key = notation + maximumSignificantDigits;
  if (!formats.has(key)) formats.set(key, new Intl.NumberFormat("en", { notation, maximumSignificantDigits }));
  return value ? formats.get(key).format(value).replace("E", "e") : "0";
}
