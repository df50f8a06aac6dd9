// The run as a whole, in plotly: step times over a heat map, and each rank's time by kind.

import { find, unpack } from "marey/dom.js";
import { time } from "marey/format.js";
import { colour, inOrder, tones, words } from "marey/theme.js";

/** @import { Measure } from "marey/analysis.js" */
/** @import { Heat, Overview } from "marey/types.js" */

/** @typedef {{react(chart: HTMLElement, traces: object[], layout: object, config: object): Promise<void>}} Plotly */
/** @typedef {HTMLElement & {on(name: string, act: (event: {points: {customdata: number}[]}) => void): void}} Chart */

const [MS, TOP, LINE, BOTTOM] = [1e6, 22, 62, 34];
const CONFIG = { displayModeBar: false, responsive: true, showTips: false };

export class Charts {
  /** @type {Plotly | undefined} */
  #plotly;
  #measure = find("measure", HTMLSelectElement);
  #grouping = find("grouping", HTMLSelectElement);
  #chart = /** @type {Chart} */ (find("run-chart", HTMLElement));
  #step = 0;

  /** @param {Overview} overview */
  constructor(overview) {
    this.overview = overview;
    this.#grouping.append(...overview.heat_maps.map((heat) => new Option(heat.grouping)));
    find("grouping-label", HTMLElement).hidden = overview.heat_maps.length < 2;
    if (!overview.heat_maps[0].blame.flat().some((cell) => cell?.[0])) this.#measure.value = "compute";
    for (const select of [this.#measure, this.#grouping]) select.addEventListener("change", () => this.draw());
    this.#reserveRoom();
  }

  /**
   * plotly takes a while to start, so the rest of the page does not wait for it.
   * @param {(step: number) => void} pick
   */
  async start(pick) {
    const script = document.createElement("script");
    script.text = await unpack("plotly").text();
    document.body.append(script);
    this.#plotly = Reflect.get(window, "Plotly");
    await this.draw();
    this.#chart.on("plotly_click", (event) => pick(event.points[0].customdata));
  }

  /** @param {number} step */
  mark(step) {
    this.#step = step;
    requestAnimationFrame(() => setTimeout(() => this.#drawRun()));
  }

  async draw() {
    this.#reserveRoom();
    await Promise.all([this.#drawRun(), this.#drawKinds()]);
  }

  get #heat() {
    return this.overview.heat_maps[this.#grouping.selectedIndex];
  }

  get #height() {
    return TOP + LINE + BOTTOM + Math.min(170, Math.max(56, 13 * this.#heat.rows.length));
  }

  #reserveRoom() {
    find("charts", HTMLElement).style.minHeight = `${this.#height}px`;
  }

  async #drawRun() {
    const [heat, { ink, quiet, panel }] = [this.#heat, tones()];
    const measure = /** @type {Measure} */ (this.#measure.value);
    const { steps, analysis } = this.overview;
    const steady = steps.filter((point) => point.steady).map((point) => point.duration_ns / MS);
    const ceiling = Math.max(analysis.measured_step_ns / MS, ...steady) * 1.25;
    const { place, edges, range, ticks } = stepAxis(heat, steps);
    const line = {
      mode: steps.length > 120 ? "lines" : "lines+markers",
      x: steps.map((point) => place(point.step)),
      // A slow warm-up would flatten the rest, so it stays at the edge.
      y: steps.map((point) => Math.min(point.duration_ns / MS, ceiling)),
      customdata: steps.map((point) => point.step),
      text: steps.map((it) => `step ${it.step}: ${time(it.duration_ns)}${it.steady ? "" : ", not steady"}`),
      hoverinfo: "text",
      line: { color: ink, width: 1.2 },
      marker: { size: 6, symbol: steps.map((point) => (point.steady ? "circle" : "circle-open")) },
      yaxis: "y2",
    };
    const cells = heat[measure];
    const largest = cells.flat().reduce((most, cell) => Math.max(most, cell?.[0] ?? 0), 0);
    const map = {
      type: "heatmap",
      x: edges,
      z: cells.map((row) => row.map((cell) => cell && cell[0] / MS)),
      customdata: cells.map((row) => row.map((cell, column) => cell?.[2] ?? heat.columns[column][0])),
      text: cells.map((row) => row.map((it) => (it ? `rank ${it[1]}, step ${it[2]}: ${time(it[0])}` : "left out"))),
      hoverinfo: "text",
      zmin: 0,
      // Noise must not look like a fault just because nothing is larger.
      zmax: Math.max(largest, analysis.measured_step_ns / 5) / MS,
      colorscale: [panel, colour(measure)].map((tone, at) => [at, tone]),
      ygap: 1,
      colorbar: {
        exponentformat: "none",
        thickness: 8,
        outlinewidth: 0,
        nticks: 4,
        ticksuffix: " ms",
        y: 0,
        yanchor: "bottom",
        ypad: 0,
        len: 0.6,
      },
    };
    const split = 1 - LINE / (this.#height - TOP - BOTTOM);
    const marker = { type: "line", yref: "paper", y0: 0, y1: 1, line: { color: quiet, width: 1.5, dash: "dot" } };
    const changes = this.overview.change_steps.map((step) => {
      const x = place(step) - 0.5;
      return { ...marker, x0: x, x1: x, line: { color: colour("blame"), width: 2 } };
    });
    await this.#plotly?.react(
      this.#chart,
      [line, map],
      this.#layout(`Step time (median ${time(analysis.measured_step_ns)}), and ${measure} by rank`, {
        xaxis: { ...axis("step"), range, ...ticks },
        yaxis: { ...rankAxis(heat, this.#height), domain: [0, split - 0.04] },
        yaxis2: { ...axis(""), domain: [split, 1], range: [0, ceiling * 1.08], nticks: 3, ticksuffix: " ms" },
        shapes: [{ ...marker, x0: place(this.#step), x1: place(this.#step) }, ...changes],
        showlegend: false,
      }),
      CONFIG,
    );
  }

  async #drawKinds() {
    const rows = this.overview.time_by_kind[this.#grouping.selectedIndex];
    const least = this.overview.analysis.measured_step_ns / 1000;
    const kinds = rows.flatMap(([, split]) => Object.keys(split).filter((kind) => split[kind] > least));
    const bars = inOrder(new Set(kinds)).map((kind) => ({
      type: "bar",
      orientation: "h",
      name: words(kind),
      x: rows.map(([, split]) => (split[kind] ?? 0) / MS),
      hovertext: rows.map(([rank, split]) => `rank ${rank}, ${words(kind)}: ${time(split[kind] ?? 0)}`),
      hoverinfo: "text",
      marker: { color: colour(kind), line: { width: 0 } },
    }));
    const whose = this.#heat.rows.some((row) => row.ranks.length > 1) ? "each row's most blamed rank" : "each rank";
    await this.#plotly?.react(
      find("kind-chart", HTMLElement),
      bars,
      this.#layout(`The average step of ${whose}`, {
        barmode: "stack",
        xaxis: axis("ms"),
        yaxis: { ...rankAxis(this.#heat, this.#height), domain: [0, 0.96 - LINE / (this.#height - TOP - BOTTOM)] },
        showlegend: true,
        legend: { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "top", bgcolor: "#0000" },
      }),
      CONFIG,
    );
  }

  /**
   * @param {string} title
   * @param {object} rest
   */
  #layout(title, rest) {
    const { paper, quiet } = tones();
    return {
      title: { text: title, font: { size: 12 }, x: 0, xref: "paper", y: 1, yanchor: "top", pad: { t: 6 } },
      height: this.#height,
      margin: { t: TOP, b: BOTTOM, l: 50, r: 16 },
      font: { family: "system-ui, sans-serif", size: 11, color: quiet },
      paper_bgcolor: paper,
      plot_bgcolor: paper,
      dragmode: false,
      hovermode: "closest",
      ...rest,
    };
  }
}

/** @param {string} title */
function axis(title) {
  return {
    title: { text: title, standoff: 2 },
    exponentformat: "none",
    gridcolor: tones().line,
    zeroline: false,
    fixedrange: true,
  };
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
  const labelled = [...columns.keys()].filter((at) => at % Math.ceil(columns.length / 12) === 0);
  const edges = [...columns.keys(), columns.length].map((at) => at - 0.5);
  const ticks = { tickvals: labelled, ticktext: labelled.map((at) => String(columns[at][0])) };
  return { place, edges, range: [-0.5, columns.length - 0.5], ticks };
}

/**
 * Where labels would collide, rows of one rank come first.
 * @param {Heat} heat
 * @param {number} height
 */
function rankAxis({ rows }, height) {
  const apart = Math.ceil((10.5 * rows.length) / (height - TOP - LINE - BOTTOM));
  const bySize = [...rows.keys()].sort((a, b) => Number(rows[a].ranks.length > 1) - Number(rows[b].ranks.length > 1));
  /** @type {number[]} */
  const ticks = [];
  for (const at of bySize) if (ticks.every((other) => Math.abs(other - at) >= apart)) ticks.push(at);
  const hasGroups = new Set(rows.map((row) => row.group)).size > 1;
  const label = (/** @type {number} */ at) => {
    const { group, label } = rows[at];
    return asText(hasGroups && group ? `${group.slice(0, 24)} · ${label}` : label);
  };
  const range = [rows.length - 0.5, -0.5];
  return { ...axis(""), range, tickvals: ticks, ticktext: ticks.map(label), showgrid: false, automargin: true };
}

/**
 * plotly reads tags in labels.
 * @param {string} name
 */
function asText(name) {
  return name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}
