// The charts of memory over time, and the roofline.

import { change } from "marey/address.js";
import { find, legendEntry, legendLine } from "marey/dom.js";
import { percent, quantity, roundUp, time } from "marey/format.js";
import { asText, axis, plot, ticksUpTo, whenPointClicked } from "marey/plotting.js";
import { nameKey } from "marey/selection.js";
import { colour, memoryPart } from "marey/theme.js";

/** @import { Memory } from "marey/analysis.js" */
/** @import { Overview } from "marey/types.js" */

const HEIGHT = 230;
const MOST_OPERATORS = 30;

/** @param {Overview} overview */
export async function drawResourceCharts(overview) {
  await Promise.all([drawPeak(overview.memory), drawGrowth(overview.memory), drawRoofline(overview)]);
  const figures = [...find("resources", HTMLElement).querySelectorAll("figure")];
  find("resources", HTMLElement).hidden = figures.every((figure) => figure.hidden);
}

export function connectResourceCharts() {
  whenPointClicked("roofline-chart", (name) => name && change({ select: nameKey("operator", name) }));
}

/**
 * @param {string} name
 * @param {string} title
 * @param {Node[]} legend
 */
function showFigure(name, title, legend) {
  find("resources", HTMLElement).hidden = find(`${name}-figure`, HTMLElement).hidden = false;
  find(`${name}-title`, HTMLElement).textContent = title;
  find(`${name}-legend`, HTMLElement).replaceChildren(...legend);
}

/** @param {Memory | null} memory */
async function drawPeak(memory) {
  if (!memory?.over_step || Object.keys(memory.over_step.bytes).length === 0) return;
  const { times_ns: times, bytes } = memory.over_step;
  const areas = Object.entries(bytes).map(([category, sizes]) => {
    const { tint, name } = memoryPart(category);
    const hovertext = sizes.map((size, at) => `${name} at ${time(times[at])}: ${quantity(size, "B")}`);
    const line = { color: tint, width: 0, shape: "hv" };
    return { name, x: times, y: sizes, stackgroup: "held", line, fillcolor: tint, hovertext, hoverinfo: "text" };
  });
  const own = memory.ranks.find(({ rank }) => rank === memory.shown_rank);
  const step = typeof own?.peak_at?.step === "number" ? `step ${own.peak_at.step}` : "the time of its peak";
  const peak = own?.peak_bytes ? `; its peak is ${quantity(own.peak_bytes, "B")}` : "";
  const legend = areas.map(({ fillcolor, name }) => legendEntry(fillcolor, name));
  showFigure("peak", `Memory of rank ${memory.shown_rank} in ${step}${peak}`, legend);
  const xaxis = { ...axis("since the first allocation shown"), ...ticksUpTo(times.at(-1) ?? 0, 5) };
  const totals = times.map((_, at) => areas.reduce((sum, { y }) => sum + y[at], 0));
  await plot("peak-chart", areas, { height: HEIGHT, xaxis, yaxis: bytesAxis(totals) });
}

/** @param {Memory | null} memory */
async function drawGrowth(memory) {
  const pools = Object.entries(memory?.over_run?.bytes ?? {}).filter(
    ([, points]) => points.length > 1 && points.some(([, size]) => size > 0),
  );
  if (!memory || pools.length === 0) return;
  const lines = pools.map(([pool, points]) => {
    const { tint, name } = memoryPart(pool);
    const hovertext = points.map(([step, size]) => `${name} after step ${step}: ${quantity(size, "B")}`);
    const [x, y] = [points.map(([step]) => step), points.map(([, size]) => size)];
    return { name, x, y, mode: "lines", line: { color: tint }, hovertext, hoverinfo: "text" };
  });
  const legend = lines.map(({ line, name }) => legendLine(line.color, name));
  showFigure("growth", `Memory of rank ${memory.shown_rank} at the end of each step`, legend);
  const xaxis = { ...axis("step"), tickformat: ",d", dtick: lines[0].x.length < 8 ? 1 : undefined };
  await plot("growth-chart", lines, { height: HEIGHT, xaxis, yaxis: bytesAxis(lines.flatMap(({ y }) => y)) });
}

/** @param {Overview} overview */
async function drawRoofline({ tables }) {
  const table = tables.find(({ name }) => name === "flops");
  /** @type {Record<string, any>[]} */
  const rows = table?.rows.map((row) => Object.fromEntries(row.map((it, at) => [table.columns[at].key, it]))) ?? [];
  const rated = rows.filter((row) => row.roof_share && row.flops_per_byte).slice(0, MOST_OPERATORS);
  if (rated.length === 0) return;
  const intensities = rated.map((row) => row.flops_per_byte);
  const bandwidth = Math.max(...rated.map((row) => row.peak_bytes_per_second));
  // There is one roof for each precision.
  const peaks = [...new Set(rated.map((row) => Number(row.peak_flops_per_second.toPrecision(3))))];
  const roofs = peaks.map((peak) => {
    const ridge = peak / bandwidth;
    const x = [Math.min(...intensities, ridge) / 2, ridge, Math.max(...intensities, ridge) * 2];
    const y = x.map((intensity) => Math.min(peak, intensity * bandwidth));
    return { x, y, mode: "lines", line: { color: colour("launch") }, hoverinfo: "skip" };
  });
  const inWords = (/** @type {Record<string, any>} */ row) => [
    `${row.name} ${row.shapes ?? ""}`.slice(0, 120),
    `${quantity(row.flops_per_second, "FLOP/s")}, ${percent(row.roof_share)} of its roof; ${time(row.total_ns)} in all`,
  ];
  const operators = {
    x: intensities,
    y: rated.map((row) => row.flops_per_second),
    mode: "markers",
    marker: {
      color: colour("compute"),
      size: rated.map((row) => 6 + 20 * Math.sqrt(row.total_ns / rated[0].total_ns)),
    },
    customdata: rated.map((row) => row.name),
    hovertext: rated.map((row) => inWords(row).map(asText).join("<br>")),
    hoverinfo: "text",
  };
  const ratings = `${quantity(bandwidth, "B/s")} and ${peaks.map((peak) => quantity(peak, "FLOP/s")).join(" or ")}`;
  showFigure("roofline", "Roofline", [
    legendLine(colour("launch"), `the GPU's rating: ${ratings}`),
    legendEntry(colour("compute"), "operators, sized by their time"),
  ]);
  await plot("roofline-chart", [...roofs, operators], {
    height: HEIGHT,
    xaxis: {
      ...axis("FLOPs for each byte moved"),
      ...logScale(
        roofs.flatMap(({ x }) => x),
        String,
      ),
    },
    yaxis: { ...axis(""), ...logScale([...roofs.flatMap(({ y }) => y), ...operators.y], inFlops) },
  });
}

/** @param {number[]} sizes */
function bytesAxis(sizes) {
  const apart = roundUp(sizes.reduce((most, size) => Math.max(most, size), 5) / 5);
  const tickvals = [0, 1, 2, 3, 4, 5].map((at) => at * apart);
  return { ...axis(""), rangemode: "tozero", tickvals, ticktext: tickvals.map((size) => quantity(size, "B")) };
}

/** @param {number} rate */
const inFlops = (rate) => quantity(rate, "FLOP/s");

/**
 * @param {number[]} values
 * @param {(value: number) => string} inWords
 */
function logScale(values, inWords) {
  const range = [Math.log10(Math.min(...values)) - 0.15, Math.log10(Math.max(...values)) + 0.15];
  const tickvals = [];
  for (let power = Math.floor(range[0]); power <= range[1]; power++) {
    for (const factor of range[1] - range[0] < 2 ? [1, 2, 5] : [1]) tickvals.push(Number(`${factor}e${power}`));
  }
  return { type: "log", range, tickvals, ticktext: tickvals.map((value) => inWords(value)) };
}
