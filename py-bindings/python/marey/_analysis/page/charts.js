// The run as a whole: step times over a heat map, and each rank's average step.

import { bind, watch } from "marey/address.js";
import { find, legendEntry } from "marey/dom.js";
import { time } from "marey/format.js";
import { asText, axis, MARGIN, plot, ticksUpTo } from "marey/plotting.js";
import { colour, inOrder, kindEntry, tones, words } from "marey/theme.js";

/** @import { Measure } from "marey/analysis.js" */
/** @import { AverageStep, Heat, Overview } from "marey/types.js" */

const LINE_HEIGHT = 76;
/** The line of step times has room for this many times the slowest steady step. */
const HEADROOM = 1.25;
/** More labels on steps that go beyond that would collide. */
const MOST_LABELS = 3;

export class Charts {
  #measure = find("measure", HTMLSelectElement);
  #grouping = find("grouping", HTMLSelectElement);
  /** @type {number | undefined} */
  #step;

  /** @param {Overview} overview */
  constructor(overview) {
    this.overview = overview;
    this.#grouping.append(...overview.heat_maps.map((heat) => new Option(heat.grouping)));
    find("grouping-label", HTMLElement).hidden = overview.heat_maps.length < 2;
    if (!overview.heat_maps[0].blame.flat().some((cell) => cell?.[0])) this.#measure.value = "work";
    bind(this.#measure, "heat");
    bind(this.#grouping, "by");
    watch(["heat", "by"], () => this.draw());
    this.draw();
  }

  /** @param {number} step */
  mark(step) {
    if (this.#step !== undefined && step !== this.#step) requestAnimationFrame(() => setTimeout(() => this.#drawRun()));
    this.#step = step;
  }

  async draw() {
    await Promise.all([this.#drawRun(), this.#drawAverageSteps()]);
  }

  get #heat() {
    return this.overview.heat_maps[this.#grouping.selectedIndex];
  }

  get #rowsHeight() {
    return Math.max(44, 13 * this.#heat.rows.length);
  }

  async #drawRun() {
    const { steps, analysis, change_steps: changes } = this.overview;
    const median = analysis.measured_step_ns;
    const average = analysis.wall_time && steps.length > 1 ? `, average ${time(analysis.wall_time.mean_step_ns)}` : "";
    const title = `Step time (median ${time(median)}${average}), and ${this.#measure.value} by rank`;
    find("run-title", HTMLElement).textContent = title;
    const { place, edges, range, ticks } = stepAxis(this.#heat, steps);
    const slowest = Math.max(median, ...steps.filter((point) => point.steady).map((point) => point.duration_ns));
    const ceiling = slowest * HEADROOM;
    const split = this.#rowsHeight / (this.#rowsHeight + LINE_HEIGHT);
    const upright = (/** @type {number} */ x, /** @type {object} */ line) => {
      return { type: "line", yref: "paper", y0: 0, y1: 1, x0: x, x1: x, line };
    };
    const beyond = steps.filter((point) => point.duration_ns > ceiling).sort((a, b) => b.duration_ns - a.duration_ns);
    find("run-legend", HTMLElement).replaceChildren(
      ...[
        steps.some((point) => !point.steady) && "○ not steady",
        beyond.length > 0 && "▲ longer than the scale",
      ].flatMap((text) => (text ? [legendEntry("", text)] : [])),
      ...(changes.length > 0 ? [legendEntry(colour("blame"), "a lasting change")] : []),
    );
    await plot("run-chart", [...stepLine(steps, place, ceiling), this.#heatMap(edges, split)], {
      height: MARGIN.t + LINE_HEIGHT + this.#rowsHeight + MARGIN.b,
      xaxis: { ...axis("step"), range, tickformat: ",d", ...ticks },
      yaxis: { ...rankAxis(this.#heat), domain: [0, split] },
      yaxis2: { ...axis(""), domain: [split + 0.08, 1], range: [0, ceiling * 1.1], ...ticksUpTo(ceiling, 3) },
      shapes: [
        upright(place(this.#step ?? 0), { color: tones().quiet, width: 1.5, dash: "dot" }),
        ...changes.map((step) => upright(place(step) - 0.5, { color: colour("blame"), width: 2 })),
      ],
      annotations: labelsApart(beyond, place, range).map(({ step, duration_ns: duration }) => {
        const position = { x: place(step), y: ceiling, yref: "y2", yanchor: "bottom", yshift: 3 };
        const across = (place(step) - range[0]) / (range[1] - range[0]);
        const xanchor = across < 0.1 ? "left" : across > 0.9 ? "right" : "center";
        return { ...position, xanchor, text: time(duration), showarrow: false };
      }),
    });
  }

  /**
   * @param {number[]} edges
   * @param {number} split the share of the height that it has
   */
  #heatMap(edges, split) {
    const { analysis } = this.overview;
    const measure = /** @type {Measure} */ (this.#measure.value);
    const cells = this.#heat[measure];
    const largest = cells.flat().reduce((most, cell) => Math.max(most, cell?.[0] ?? 0), 0);
    const summedOver = measure === "blame" ? Math.max(1, analysis.ranks.length - 1) : 1;
    // Noise must not look like a fault just because nothing is larger.
    const zmax = Math.max(largest, (analysis.measured_step_ns * summedOver) / 5);
    const inWords = (/** @type {number[] | null} */ cell) =>
      cell ? `rank ${cell[1]}, step ${cell[2]}: ${measure} ${time(cell[0])}` : "left out";
    const colorbar = { thickness: 8, outlinewidth: 0, y: 0, yanchor: "bottom", ypad: 0, len: split };
    return {
      type: "heatmap",
      x: edges,
      z: cells.map((row) => row.map((cell) => cell?.[0] ?? null)),
      customdata: cells.map((row) => row.map((cell, column) => cell?.[2] ?? this.#heat.columns[column][0])),
      text: cells.map((row) => row.map(inWords)),
      hoverinfo: "text",
      zmin: 0,
      zmax,
      colorscale: [tones().panel, colour(measure === "work" ? "compute" : measure)].map((tone, at) => [at, tone]),
      ygap: 1,
      colorbar: { ...colorbar, ...ticksUpTo(zmax, 3) },
    };
  }

  async #drawAverageSteps() {
    const rows = this.overview.average_steps[this.#grouping.selectedIndex];
    const least = this.overview.analysis.measured_step_ns / 1000;
    const kinds = inOrder(new Set(rows.flatMap((row) => Object.keys(row.kinds).filter((it) => row.kinds[it] > least))));
    /** @type {(kind: string, length: (row: AverageStep) => number, marker?: object) => object} */
    const bars = (kind, length, marker) => ({
      type: "bar",
      orientation: "h",
      x: rows.map(length),
      hovertext: rows.map((row) => partInWords(row, kind)),
      hoverinfo: "text",
      marker: { color: colour(kind), line: { width: 0 }, ...marker },
    });
    const pattern = { shape: "/", size: 5, solidity: 0.4, fgcolor: colour("compute"), bgcolor: colour("waiting") };
    const traces = kinds.flatMap((kind) => {
      if (kind !== "waiting") return [bars(kind, (row) => row.kinds[kind] ?? 0)];
      const hatched = bars(kind, (row) => row.work_while_waiting_ns, { pattern });
      return [hatched, bars(kind, (row) => (row.kinds[kind] ?? 0) - row.work_while_waiting_ns)];
    });
    const legend = kinds.map(kindEntry);
    if (rows.some((row) => row.work_while_waiting_ns > least)) {
      const hatching = `repeating-linear-gradient(135deg, ${colour("compute")} 0 2px, ${colour("waiting")} 0 5px)`;
      legend.splice(kinds.indexOf("waiting"), 0, legendEntry(hatching, "waiting, while the GPU also computes"));
    }
    const whose = this.#heat.rows.some((row) => row.ranks.length > 1) ? "each row's most blamed rank" : "each rank";
    find("kind-title", HTMLElement).textContent = `The average step of ${whose}`;
    find("kind-legend", HTMLElement).replaceChildren(...legend);
    const longest = Math.max(...rows.map((row) => Object.values(row.kinds).reduce((sum, part) => sum + part, 0)));
    await plot("kind-chart", traces, {
      height: MARGIN.t + this.#rowsHeight + MARGIN.b,
      barmode: "stack",
      xaxis: { ...axis(""), ...ticksUpTo(longest, 5) },
      yaxis: rankAxis(this.#heat),
    });
  }
}

/**
 * @param {AverageStep} step
 * @param {string} kind
 */
function partInWords({ rank, kinds, work_while_waiting_ns: both }, kind) {
  const text = `rank ${rank}, ${words(kind)}: ${time(kinds[kind] ?? 0)}`;
  if (both > 0 && kind === "waiting") return `${text}; the GPU also computes in ${time(both)} of it`;
  return both > 0 && kind === "compute" ? `${text}, and ${time(both)} more while waiting` : text;
}

/**
 * A slow warm-up would flatten the rest, so it stays at the edge, under a mark of its own.
 * @param {Overview["steps"]} steps
 * @param {(step: number) => number} place
 * @param {number} ceiling
 */
function stepLine(steps, place, ceiling) {
  const trace = (/** @type {Overview["steps"]} */ points) => ({
    x: points.map((point) => place(point.step)),
    y: points.map((point) => Math.min(point.duration_ns, ceiling)),
    customdata: points.map((point) => point.step),
    text: points.map((it) => `step ${it.step}: ${time(it.duration_ns)}${it.steady ? "" : ", not steady"}`),
    hoverinfo: "text",
    yaxis: "y2",
  });
  const color = tones().ink;
  const isBeyond = (/** @type {{duration_ns: number}} */ point) => point.duration_ns > ceiling;
  const marked = steps.filter((point) => steps.length <= 120 || !point.steady);
  const symbol = marked.map((point) => (isBeyond(point) ? "triangle-up" : point.steady ? "circle" : "circle-open"));
  const size = marked.map((point) => (isBeyond(point) ? 10 : 6));
  return [
    { ...trace(steps), mode: "lines", line: { color, width: 1.2 } },
    { ...trace(marked), mode: "markers", marker: { color, size, symbol, opacity: 1, line: { width: 0 } } },
  ];
}

/**
 * The first few points that lie far enough apart for a label each.
 * @param {Overview["steps"]} points
 * @param {(step: number) => number} place
 * @param {number[]} range
 */
function labelsApart(points, place, [from, to]) {
  /** @type {Overview["steps"]} */
  const kept = [];
  for (const point of points) {
    if (kept.every((other) => Math.abs(place(other.step) - place(point.step)) > (to - from) / 7)) kept.push(point);
  }
  return kept.slice(0, MOST_LABELS);
}

/**
 * Steps that were not recorded take no room. In a long run the line goes beyond the heat map, which has one block.
 * @param {Heat} heat
 * @param {{step: number}[]} points
 */
function stepAxis({ columns }, points) {
  const [start, end] = [columns[0][0], columns[columns.length - 1][1]];
  const [from, to] = [Math.min(start, points[0].step), Math.max(end, points[points.length - 1].step)];
  const hasGaps = columns.some(([first], at) => at > 0 && first > columns[at - 1][1] + 1);
  if ((!hasGaps && columns.length > 12) || from < start || to > end) {
    const edges = [...columns.map(([first]) => first - 0.5), end + 0.5];
    return { place: (/** @type {number} */ step) => step, edges, range: [from - 0.5, to + 0.5], ticks: {} };
  }
  const place = (/** @type {number} */ step) => {
    const at = Math.max(
      0,
      columns.findIndex(([, last]) => step <= last),
    );
    const [first, last] = columns[at];
    return at - 0.5 + (step - first + 0.5) / (last - first + 1);
  };
  const labelled = [...columns.keys()].filter((at) => at % Math.ceil(columns.length / 10) === 0);
  const edges = [...columns.keys(), columns.length].map((at) => at - 0.5);
  const ticks = { tickvals: labelled, ticktext: labelled.map((at) => String(columns[at][0])) };
  return { place, edges, range: [-0.5, columns.length - 0.5], ticks };
}

/** @param {Heat} heat */
function rankAxis({ rows }) {
  const hasGroups = new Set(rows.map((row) => row.group)).size > 1;
  const ticktext = rows.map(({ group, label }) =>
    asText(hasGroups && group ? `${group.slice(0, 24)} · ${label}` : label),
  );
  return { ...axis(""), range: [rows.length - 0.5, -0.5], tickvals: [...rows.keys()], ticktext, showgrid: false };
}
