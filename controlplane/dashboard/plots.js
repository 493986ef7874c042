// Latencies over time, on a logarithmic scale.

import { clock, count, empty, h, span, svg } from "./parts.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [380, 120, 50, 6, 8, 18];

function scatter(samples, least, most) {
  const times = samples.map(([at]) => at / 1000);
  const [first, last] = [Math.min(...times), Math.max(...times)];
  const low = Math.floor(Math.log10(least));
  const high = Math.max(low + 1, Math.ceil(Math.log10(most)));
  const x = (at) => LEFT + (last > first ? (at - first) / (last - first) : 0.5) * (WIDTH - LEFT - RIGHT);
  const y = (ms) => HEIGHT - BOTTOM - ((Math.log10(ms) - low) / (high - low)) * (HEIGHT - BOTTOM - TOP);
  const decades = Array.from({ length: high - low + 1 }, (_, step) => 10 ** (low + step));
  return [
    decades.map((ms) => [
      svg("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(ms), y2: y(ms) }),
      svg("text", { x: LEFT - 6, y: y(ms) + 3, "text-anchor": "end" }, span(ms)),
    ]),
    svg("text", { x: LEFT, y: HEIGHT - 3 }, clock(first)),
    svg("text", { x: WIDTH - RIGHT, y: HEIGHT - 3, "text-anchor": "end" }, clock(last)),
    samples.map(([at, ms]) => svg("circle", { cx: x(at / 1000), cy: y(Math.max(ms, least)), r: 2.2 })),
  ];
}

// Each sample is a time in microseconds, and milliseconds.
export function plot(title, samples) {
  if (!samples.length) return h("figure", {}, h("figcaption", {}, h("h3", {}, title)), empty("None yet."));
  const sorted = samples.map(([, ms]) => Math.max(ms, 0.1)).sort((a, b) => a - b);
  const rank = (share) => span(sorted[Math.ceil(share * sorted.length) - 1]);
  const summary = `p50 ${rank(0.5)}, p99 ${rank(0.99)}, of the last ${count(sorted.length)}`;
  const picture = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}: ${summary}` };
  const caption = h("figcaption", {}, h("h3", {}, title), h("span", { class: "soft" }, summary));
  return h("figure", {}, caption, svg("svg", picture, scatter(samples, sorted[0], sorted.at(-1))));
}
