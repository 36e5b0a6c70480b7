// The four charts, drawn by uPlot (MIT licence; see uPlot.LICENSE).

import * as format from "./format.js";

export const PHASES = { steps: "blue", coding: "green", waiting: "orange", fetching: "purple", applying: "grey" };
const HEIGHT = 190;
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power));

const colour = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

class Chart {
  // Each line has a label, a colour and `read(row, status)`; `plot(row)` places it if that differs.
  constructor(id, write, lines, scale, ticks = {}) {
    this.lines = lines;
    this.values = lines.map(() => []);
    const box = document.getElementById(id).appendChild(document.createElement("div"));
    box.className = "plot";
    const axis = { stroke: colour("faint"), grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };
    // With no cursor on the chart, the legend gives each line's newest value.
    const legend = (_, __, line, index) => {
      const values = this.values[line - 1];
      return write(index == null ? values.findLast((value) => value != null) : values[index]);
    };
    const options = {
      width: box.clientWidth,
      height: HEIGHT,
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
          spanGaps: true,
          value: legend,
          points: { fill: colour(line.colour), size: 5, space: 16 },
          ...line.style,
        })),
      ],
    };
    this.plot = new uPlot(options, [[], ...this.values], box);
    new ResizeObserver(() => this.plot.setSize({ width: box.clientWidth, height: HEIGHT })).observe(box);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.plot.redraw(true, true));
  }

  draw(status) {
    const rows = status.rounds;
    this.values = this.lines.map((line) => rows.map((row) => line.read(row, status) ?? null));
    const placed = this.lines.map((line, index) => (line.plot ? rows.map(line.plot) : this.values[index]));
    this.plot.setData([rows.map((row) => row.round), ...placed]);
  }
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
          style: { points: { show: true, size: 6, fill: colour("orange") } },
        },
      ],
      { range: (_, low, high) => [Math.min(0, low), Math.max(1, high)] },
    ),
    new Chart(
      "bytes",
      format.bytes,
      [
        { label: "contribution", colour: "blue", read: (row) => row.contribution_bytes || null },
        { label: "DiLoCo", colour: "blue", read: dense("contribution_bytes", 4), style: dashed },
        { label: "patch", colour: "green", read: (row) => row.patch_bytes || null },
        { label: "full weights", colour: "green", read: dense("patch_bytes", 2), style: dashed },
      ],
      { distr: 3, range: decades },
      { splits: (_, __, low, high) => [...Array(20).keys()].map((n) => 10 ** n).filter((n) => n >= low && n <= high) },
    ),
    new Chart(
      "time",
      format.seconds,
      stackedPhases(),
      { range: (_, __, high) => [0, 1.05 * high || 1] },
      { values: (_, marks) => marks.map((mark) => `${mark} s`) },
    ),
    new Chart(
      "sparsity",
      format.percent,
      [{ label: "not sent", colour: "blue", read: (row) => (row.sent == null ? null : 1 - row.sent) }],
      { range: (_, low) => [Math.max(0, Math.floor(20 * (low ?? 1) - 0.2) / 20), 1] },
      { values: (_, marks) => marks.map((mark) => `${Number((100 * mark).toFixed(1))}%`) },
    ),
  ];
}
