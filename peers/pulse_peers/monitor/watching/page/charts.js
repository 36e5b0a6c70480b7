// The charts, drawn by uPlot (MIT licence; see uPlot.LICENSE).

import * as format from "./format.js";
import { drawMarks } from "./marks.js";

export const PHASES = { steps: "blue", coding: "green", waiting: "orange", fetching: "purple", applying: "grey" };
const HEIGHT = 190;
const SMALL_HEIGHT = 120;
const REWARD_COLOURS = ["blue", "orange", "green", "purple", "red", "grey", "text", "faint"];
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power));

const UNIT_OR_MORE = { range: (_, low, high) => [Math.min(0, low), Math.max(1, high)] };
const FROM_ZERO = { range: (_, __, high) => [0, 1.1 * high || 1] };

const colour = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// uPlot breaks a line at null, and draws it through undefined.
function bridged(rows, values) {
  const rounds = rows.filter((_, index) => values[index] != null).map((row) => row.round);
  const usual = format.median(rounds.slice(1).map((round, index) => round - rounds[index]));
  let next = 0;
  return values.map((value, index) => {
    if (value != null) next += 1;
    else if (rounds[next] - rounds[next - 1] <= 2 * usual && rows[index].round < rounds[next]) return undefined;
    return value;
  });
}

// A value between two gaps has no line to be seen by.
function lone(plot, line, roomy) {
  const values = plot.data[line];
  const alone = (index) => values[index] != null && values[index - 1] == null && values[index + 1] == null;
  return roomy ? null : [...values.keys()].filter(alone);
}

class Chart {
  // Each line has a label, a colour and `read(row, status)`; `plot(row)` places it if that differs.
  // A `sampled` one is measured only every few rounds.
  constructor(id, write, lines, scale, ticks = {}) {
    this.lines = lines;
    this.values = lines.map(() => []);
    this.rows = [];
    this.section = document.getElementById(id);
    this.optional = this.section.parentElement.id === "details";
    const box = (this.box = this.section.appendChild(document.createElement("div")));
    const height = this.optional ? SMALL_HEIGHT : HEIGHT;
    box.className = "plot";
    const axis = { stroke: colour("faint"), grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };
    // With no cursor on the chart, the legend gives each line's newest value, and its round if that is old.
    const legend = (_, __, line, index) => {
      const values = this.values[line - 1];
      if (index != null) return write(values[index]);
      const last = values.findLastIndex((value) => value != null);
      const old = last >= 0 && last < values.length - 1;
      return write(values[last]) + (old ? ` at round ${this.rows[last].round}` : "");
    };
    const options = {
      width: box.clientWidth,
      height,
      hooks: { draw: [(plot) => this.marked && drawMarks(plot, this.marked, colour)] },
      cursor: { y: false, drag: { x: false }, sync: { key: "round" } },
      legend: {
        markers: {
          stroke: (_, line) => line && `var(--${lines[line - 1].colour})`,
          fill: (_, line) => line && !lines[line - 1].style?.dash && `var(--${lines[line - 1].colour})`,
          dash: (_, line) => (lines[line - 1]?.style?.dash ? "dotted" : "solid"),
        },
      },
      scales: { x: { time: false, range: (_, __, last) => [0, Math.max(1, last) * 1.02 + 0.4] }, y: scale },
      axes: [
        { ...axis, size: 26, incrs: WHOLE_STEPS },
        { ...axis, size: 62, values: (_, marks) => marks.map((mark) => mark == null ? "" : write(mark)), ...ticks },
      ],
      series: [
        { label: "round", value: (plot, round) => round ?? plot.data[0].at(-1) ?? "–" },
        ...lines.map((line) => ({
          label: line.label,
          stroke: colour(line.colour),
          width: 2,
          value: legend,
          points: { fill: colour(line.colour), size: 5, space: 16, filter: lone },
          ...line.style,
        })),
      ],
    };
    this.plot = new uPlot(options, [[], ...this.values], box);
    new ResizeObserver(() => this.plot.setSize({ width: box.clientWidth, height })).observe(box);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.plot.redraw(true, true));
  }

  draw(status) {
    const rows = (this.rows = status.rounds);
    this.marked = this.section.parentElement.id === "charts" ? null : status;
    this.values = this.lines.map((line) => rows.map((row) => line.read(row, status) ?? null));
    this.section.hidden = this.optional && this.values.flat().every((value) => value == null);
    const placed = this.lines.map((line, index) =>
      line.plot ? rows.map(line.plot) : line.sampled ? bridged(rows, this.values[index]) : this.values[index],
    );
    this.plot.setData([rows.map((row) => row.round), ...placed]);
  }
}

// Its lines are the run's rewards or sources, which are known only from the metrics and can change.
class NamedChart {
  constructor(key, sampled = false) {
    this.key = key;
    this.sampled = sampled;
  }

  draw(status) {
    const { key, sampled } = this;
    const names = [...new Set(status.rounds.flatMap((row) => Object.keys(row[key])))];
    if (JSON.stringify(names) !== this.names) {
      this.names = JSON.stringify(names);
      this.chart?.plot.destroy();
      this.chart?.box.remove();
      const lines = names.map((name, index) => ({
        label: name,
        colour: REWARD_COLOURS[index % REWARD_COLOURS.length],
        read: (row) => (Object.hasOwn(row[key], name) ? row[key][name] : null),
        sampled,
      }));
      this.chart = names.length ? new Chart(key, format.score, lines, UNIT_OR_MORE) : null;
    }
    this.chart?.draw(status);
  }
}

// One round that sat through a pause runs off the top, and leaves the others readable.
function usualTimes(plot, _, high) {
  const lengths = plot.data[1].filter((length) => length != null).sort((a, b) => a - b);
  const usual = lengths[Math.floor(0.9 * (lengths.length - 1))];
  return [0, 1.05 * (high > 3 * usual ? 1.5 * usual : high) || 1];
}

// A stack is drawn tallest first, so that each part covers the foot of the one before.
function stackedPhases() {
  const names = Object.keys(PHASES);
  const paths = uPlot.paths.bars({ size: [0.75, 36] });
  return names
    .map((name, index) => ({
      label: name,
      colour: PHASES[name],
      read: (row) => row.phase_seconds?.[name],
      plot: (row) => row.phase_seconds && format.sum(names.slice(0, index + 1).map((n) => row.phase_seconds[n])),
      style: { paths, width: 0, fill: colour(PHASES[name]), points: { show: false } },
    }))
    .reverse();
}

export function makeCharts() {
  const dashed = { dash: [6, 5], width: 1.5, points: { show: false } };
  const line = (label, colour, key) => ({ label, colour, read: (row) => row[key] });
  const percents = { values: (_, marks) => marks.map((mark) => `${Number((100 * mark).toFixed(1))}%`) };
  const dense = (key, size) => (row, status) => (row[key] ? size * status.parameters || null : null);
  const decades = (_, low, high) =>
    low == null ? [1e3, 1e9] : [10 ** Math.floor(Math.log10(low)), 10 ** Math.ceil(Math.log10(high * 1.01))];
  return [
    new Chart(
      "learning",
      format.score,
      [
        { label: "reward", colour: "blue", read: (row) => row.reward },
        {
          label: "held-out accuracy",
          colour: "orange",
          read: (row) => row.accuracy,
          sampled: true,
          style: { points: { show: true, size: 6, fill: colour("orange") } },
        },
      ],
      UNIT_OR_MORE,
    ),
    new NamedChart("rewards"),
    new NamedChart("sources"),
    new NamedChart("accuracies", true),
    new Chart(
      "signal",
      format.percent,
      [line("groups with signal", "green", "signal"), line("cut off", "grey", "cut_off")],
      UNIT_OR_MORE,
      percents,
    ),
    new Chart("length", format.figure, [line("tokens", "blue", "length")], FROM_ZERO),
    new Chart("calls", format.figure, [line("an episode", "green", "tool_calls")], FROM_ZERO),
    new Chart("entropy", format.figure, [line("nats a token", "purple", "entropy")], FROM_ZERO),
    new Chart("kl", format.figure, [line("nats a token", "orange", "kl")], FROM_ZERO),
    new Chart("gradient", format.figure, [line("before clipping", "blue", "grad_norm")], FROM_ZERO),
    new Chart(
      "bytes",
      format.bytes,
      [
        { label: "contribution", colour: "blue", read: (row) => row.contribution_bytes || null },
        { label: "DiLoCo", colour: "blue", read: dense("contribution_bytes", 4), style: dashed },
        { label: "patch", colour: "green", read: (row) => row.patch_bytes || null, sampled: true },
        { label: "full weights", colour: "green", read: dense("patch_bytes", 2), style: dashed, sampled: true },
      ],
      { distr: 3, range: decades },
      { splits: (_, __, low, high) => [...Array(20).keys()].map((n) => 10 ** n).filter((n) => n >= low && n <= high) },
    ),
    new Chart(
      "time",
      format.seconds,
      stackedPhases(),
      { range: usualTimes },
      { values: (_, marks) => marks.map((mark) => `${mark} s`) },
    ),
    new Chart(
      "sparsity",
      format.percent,
      [{ label: "not sent", colour: "blue", read: (row) => (row.sent == null ? null : 1 - row.sent) }],
      { range: (_, low) => [Math.max(0, Math.floor(20 * (low ?? 1) - 0.2) / 20), 1] },
      percents,
    ),
  ];
}
