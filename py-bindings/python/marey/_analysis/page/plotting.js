// What all of plotly's charts share. Their titles and legends are the document's, which wraps them at any width.

import { find, unpack } from "marey/dom.js";
import { timeTicks } from "marey/format.js";
import { tones } from "marey/theme.js";

/** @typedef {{react(chart: HTMLElement, traces: object[], layout: object, config: object): Promise<void>}} Plotly */
/** @typedef {HTMLElement & {on?(name: string, act: (event: {points: {customdata: any}[]}) => void): void}} Chart */

export const MARGIN = { t: 14, b: 42, l: 56, r: 20 };
const CONFIG = { displayModeBar: false, responsive: true, showTips: false };

/** @type {Plotly | undefined} */
let plotly;

/** plotly takes a while to start, so the rest of the page does not wait for it. */
export async function startPlotly() {
  const script = document.createElement("script");
  script.text = await unpack("plotly").text();
  document.body.append(script);
  plotly = Reflect.get(window, "Plotly");
}

/**
 * Until plotly has started, this only keeps the chart's room free.
 * @param {string} id
 * @param {object[]} traces
 * @param {{height: number} & Record<string, unknown>} layout
 */
export async function plot(id, traces, layout) {
  const { paper, quiet } = tones();
  const chart = find(id, HTMLElement);
  chart.style.height = `${layout.height}px`;
  const shared = {
    margin: { ...MARGIN },
    font: { family: "system-ui, sans-serif", size: 11, color: quiet },
    paper_bgcolor: paper,
    plot_bgcolor: paper,
    dragmode: false,
    hovermode: "closest",
    showlegend: false,
  };
  await plotly?.react(chart, traces, { ...shared, ...layout }, CONFIG);
}

/**
 * @param {string} id of a chart that has been drawn
 * @param {(customdata: any) => void} act
 */
export function whenPointClicked(id, act) {
  /** @type {Chart} */
  const chart = find(id, HTMLElement);
  chart.on?.("plotly_click", (event) => act(event.points[0].customdata));
}

/** @param {string} title */
export function axis(title) {
  const text = { text: title, standoff: 6 };
  return {
    title: text,
    gridcolor: tones().line,
    zeroline: false,
    fixedrange: true,
    automargin: true,
    tickangle: 0,
    ticklabelstandoff: 4,
  };
}

/**
 * For an axis in nanoseconds.
 * @param {number} largest
 * @param {number} most ticks
 */
export function ticksUpTo(largest, most) {
  const ticks = timeTicks(0, largest, largest / most);
  return { tickvals: ticks.map(({ ns }) => ns), ticktext: ticks.map(({ label }) => label) };
}

/**
 * plotly reads tags in labels.
 * @param {string} name
 */
export function asText(name) {
  return name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}
