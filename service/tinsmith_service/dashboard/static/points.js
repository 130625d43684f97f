// A curve's points. Each is `{first, last, count, mean, low, high}`, since it may stand for several merged steps.

// Past this, a curve is fetched anew, with its points merged.
const MOST_POINTS = 1200;
// So that the address stays short.
const SPANS_AT_ONCE = 12;
const PATIENCE_MS = 20000;

export const middle = ({ first, last }) => (first + last) / 2;

/** The item of the lowest cost, or undefined if there is none. */
export function least(items, cost) {
  return items.reduce((best, item) => (cost(item) < cost(best) ? item : best), items[0]);
}

/** Adds to each point a `value`: an exponential moving average of the means, corrected for its start. */
export function smoothed(points, weight) {
  let sum = 0;
  let total = 0;
  return points.map((point) => ({ ...point, value: (sum = weight * sum + point.mean) / (total = weight * total + 1) }));
}

/** The points divided at each gap: where twice their usual distance passes without one, and more than a merged one spans. */
export function stretches(points) {
  const distances = points.slice(1).map((point, index) => point.first - points[index].last);
  const usual = distances.toSorted((a, b) => a - b)[distances.length >> 1];
  const widest = Math.max(...points.map(({ first, last }) => last - first));
  const found = [];
  for (const [index, point] of points.entries()) {
    const distance = distances[index - 1];
    if (index && (distance < 2 * usual || distance <= widest)) found.at(-1).push(point);
    else found.push([point]);
  }
  return found;
}

/** One metric of one run. As it grows, only its new points are fetched. */
export class Curve {
  points = [];
  fetched = {};

  /** `step` is the curve's last, and `rewrites` changes when earlier ones do. The `range` may end at Infinity. */
  async update({ url, name, step, rewrites }, [start, end]) {
    const version = String([rewrites, start, end]);
    const holds = this.fetched.version === version;
    if (holds && this.fetched.step === step) return;
    const kept = holds && this.points.length < MOST_POINTS ? this.points : [];
    const span = [kept.length ? kept.at(-1).last + 1 : start, end < Infinity ? end : "", name];
    const rows = await fetchSpan(url, span.join());
    const added = rows.map(([first, last, count, mean, low, high]) => ({ first, last, count, mean, low, high }));
    this.points = [...kept, ...added];
    this.fetched = { version, step };
  }
}

const batches = new Map();

/** Spans of one run that are wanted at the same moment share a request. */
async function fetchSpan(url, span) {
  let batch = batches.get(url);
  if (!batch || batch.spans.length === SPANS_AT_ONCE) {
    const spans = [];
    const answer = Promise.resolve().then(async () => {
      batches.delete(url);
      const query = new URLSearchParams(spans.map((each) => ["span", each]));
      const options = { headers: { Accept: "application/json" }, signal: AbortSignal.timeout(PATIENCE_MS) };
      const response = await fetch(`${url}?${query}`, options);
      if (!response.ok) throw new Error(response.statusText);
      return response.json();
    });
    batches.set(url, (batch = { spans, answer }));
  }
  const place = batch.spans.push(span) - 1;
  return (await batch.answer)[place];
}
