// The last minute, as one bar for each second.

import { byId, element, fill, fromTemplate } from "./dom.js";
import { count, duration, percent } from "./format.js";

const BARS = 60;

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const rate = (tokens) => `${count(tokens)} tok/s`;

// A span is two readings of /stats. `bar` gives its stacked parts, by colour.
const growth = ([from, to], read) => read(to) - read(from);
const perSecond = (span, read) => growth(span, read) / growth(span, (stats) => stats.time);

const hitRate = {
  title: "Hit rate",
  format: percent,
  top: 1,
  bar(span) {
    const asked = growth(span, (stats) => stats.prompt_tokens);
    const share = (tier) => growth(span, (stats) => stats.cached_tokens_by_tier[tier]) / asked;
    const tiers = Object.keys(span[1].cached_tokens_by_tier);
    const parts = Object.fromEntries(tiers.map((tier) => [tier, share(tier)]));
    return { ...parts, computed: 1 - sum(Object.values(parts)) };
  },
  figure: (span) => 1 - hitRate.bar(span).computed,
  note: (span) => `of ${count(growth(span, (stats) => stats.prompt_tokens))} prompt tokens`,
};

const throughput = {
  title: "Output",
  format: rate,
  bar: (span) => ({ plain: throughput.figure(span) }),
  figure: (span) => perSecond(span, (stats) => stats.generated_tokens),
  note(span) {
    const prefill = perSecond(span, (stats) => {
      const rejected = stats.drafted_tokens - stats.accepted_tokens;
      return stats.computed_tokens - stats.generated_tokens - rejected;
    });
    return `prefill ${rate(Math.max(0, prefill))}`;
  },
};

function latency(title, name) {
  const counts = ([from, to]) =>
    to.latencies[name].counts.map((n, bucket) => n - from.latencies[name].counts[bucket]);
  const mean = (span) => growth(span, (stats) => stats.latencies[name].seconds) / sum(counts(span));
  function note(span) {
    const waits = counts(span);
    const bucket = waits.findIndex((_, last) => sum(waits.slice(0, last + 1)) >= 0.95 * sum(waits));
    const bound = span[1].latencies[name].bounds[bucket];
    return sum(waits) && bound ? `95% within ${duration(bound)}` : "";
  }
  return { title, format: duration, bar: (span) => ({ plain: mean(span) }), figure: mean, note };
}

const charts = [
  hitRate,
  throughput,
  latency("First token", "first_token"),
  latency("Between tokens", "inter_token"),
].map((chart) => ({ ...chart, card: fromTemplate("chart") }));

for (const { card, title } of charts) {
  card.querySelector("h2").textContent = title;
  byId("charts").append(card);
}

let readings = [];

export function showCharts(stats) {
  const [last, time] = [readings.at(-1), performance.now() / 1000];
  if (last && Math.floor(time) === Math.floor(last.time)) return;
  const countsRestarted = stats.core_restarts !== last?.core_restarts || stats.steps < last.steps;
  readings = countsRestarted ? [] : readings.filter((old) => old.time > time - BARS);
  readings.push({ ...stats, time });
  for (const chart of charts) draw(chart);
}

function draw({ card, format, top, bar, figure, note }) {
  const now = readings.at(-1);
  const stacks = Array.from({ length: BARS }, () => ({}));
  const after = (reading) => Math.max(0, BARS - Math.floor(now.time) + Math.floor(reading.time));
  readings.slice(1).forEach((to, index) => {
    const from = readings[index];
    stacks.fill(bar([from, to]), after(from), after(to)); // a late poll covers several bars
  });
  const scale = top ?? roundUp(Math.max(...stacks.map((stack) => sum(Object.values(stack)) || 0)));
  const minute = [readings[0], now];
  fill(card, { figure: format(figure(minute)), note: note(minute), scale: scale ? format(scale) : "" });
  card.querySelector(".bars").replaceChildren(...stacks.map((stack) => column(stack, scale)));
}

function column(stack, scale) {
  const parts = Object.entries(stack).filter(([, value]) => value > 0);
  const blocks = parts.map(([colour, value]) => {
    const block = element("i", colour);
    block.style.height = `${(100 * value) / scale}%`;
    return block;
  });
  return element("div", "", ...blocks);
}

/** Up to one significant digit, so that the scale holds still. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return value && Math.ceil(value / unit) * unit;
}
