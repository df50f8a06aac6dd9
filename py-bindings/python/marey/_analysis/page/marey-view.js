// The Marey graph's state, and what the pointer and the keys do to it.

import { bind, change, read, watch } from "marey/address.js";
import { find, setEnabled, showTooltip, whenClicked } from "marey/dom.js";
import { moment } from "marey/format.js";
import { endOf, least } from "marey/lanes.js";
import { drawMarey } from "marey/marey-draw.js";
import { GUTTER, Layout } from "marey/marey-layout.js";
import { spotInWords, writeLegend } from "marey/marey-words.js";
import { keyOfSpot } from "marey/selection.js";

/** @import { Bar, Spot } from "marey/lanes.js" */
/** @import { Span } from "marey/analysis.js" */
/** @import { Selection } from "marey/selection.js" */
/** @import { Step } from "marey/types.js" */

const NARROWEST_TICKS = 20;
const NS_PER_MS = 1e6;
/** The room on each side of what is zoomed to, as a share of its length. */
const MARGIN = 0.1;

/**
 * The value of `zoom` that shows these bars.
 * @param {Step} step
 * @param {Bar[]} bars
 */
export function zoomAround(step, bars) {
  if (bars.length === 0) return null;
  const start = bars.reduce((first, bar) => Math.min(first, bar.start), Number.POSITIVE_INFINITY);
  const end = bars.reduce((last, bar) => Math.max(last, endOf(bar)), start);
  return asZoom(step, { start: start - (end - start) * MARGIN, end: end + (end - start) * MARGIN });
}

/**
 * The address has milliseconds since the step began, and nothing for the whole step.
 * @param {Step} step
 * @param {Span} asked
 */
function asZoom(step, asked) {
  const { start, end } = within(step, asked);
  if (end - start >= step.end - step.start) return null;
  return [start, end].map((ticks) => Number(((ticks * step.tick_ns) / NS_PER_MS).toFixed(6))).join("_");
}

/**
 * @param {Step} step
 * @param {Span} asked
 */
function within(step, asked) {
  const length = Math.min(Math.max(asked.end - asked.start, NARROWEST_TICKS), step.end - step.start);
  const start = Math.max(step.start, Math.min((asked.start + asked.end - length) / 2, step.end - length));
  return { start, end: start + length };
}

/** @param {Step} step */
function viewInAddress(step) {
  const [start, end] = (read("zoom") ?? "").split("_").map((ms) => (Number(ms) * NS_PER_MS) / step.tick_ns);
  return within(step, Number.isFinite(end + start) && end > start ? { start, end } : step);
}

export class MareyView {
  #canvas = find("marey-canvas", HTMLCanvasElement);
  #path = find("show-path", HTMLInputElement);
  #resources = find("show-resources", HTMLInputElement);
  #ghost = find("ghost", HTMLSelectElement);
  #stack = find("stack", HTMLSelectElement);
  /** @type {Span[]} The zooms that a double click goes back through. */
  #earlier = [];
  /** @type {Selection | undefined} */
  #selection;
  /** @type {Spot | undefined} */
  #cursor;
  /** @type {[number, number] | undefined} */
  #brush;
  #wasDragged = false;
  #layout;
  #shorten;

  /**
   * @param {Step} step
   * @param {(name: string) => string} shorten
   */
  constructor(step, shorten) {
    this.#shorten = shorten;
    this.#layout = new Layout(step, step, 0, { withResources: false, stackRow: -1 });
    this.#resources.checked = step.rows.length === 1;
    bind(this.#path, "path");
    bind(this.#resources, "resources");
    bind(this.#ghost, "ghost");
    this.#stack.addEventListener("change", () => change({ stack: this.#stack.value }));
    watch(["path", "ghost"], () => this.#writeLegend());
    watch(["path", "resources", "ghost", "stack", "zoom"], () => this.draw());
    whenClicked("reset", () => change({ zoom: null }));
    this.#canvas.addEventListener("keydown", (event) => this.#press(event));
    this.#canvas.addEventListener("blur", () => showTooltip([]));
    this.#followDrags();
    this.#followClicks();
  }

  /**
   * @param {Step} step
   * @param {Selection | undefined} selection
   */
  show(step, selection) {
    if (step !== this.#layout.step) {
      [this.#earlier, this.#cursor] = [[], undefined];
      showTooltip([]);
    }
    this.#selection = selection;
    find("resources-label", HTMLElement).hidden = step.rows.every((row) => row.memory.length + row.flops.length === 0);
    const withStacks = step.rows.filter((row) => row.python.length + row.spans.length > 0);
    const options = withStacks.map((row) => new Option(row.label, String(row.ranks[0])));
    this.#stack.replaceChildren(new Option("none"), ...options);
    find("stack-label", HTMLElement).hidden = options.length === 0;
    this.draw(step);
    this.#writeLegend();
  }

  draw(step = this.#layout.step) {
    const view = viewInAddress(step);
    // Whichever way the view has widened, there is no going back into a narrower one.
    this.#earlier = this.#earlier.filter(({ start, end }) => end - start > (view.end - view.start) * 1.001);
    this.#stack.value = read("stack") ?? (step.rows.length === 1 ? String(step.rows[0].ranks[0]) : "none");
    if (this.#stack.selectedIndex < 0) this.#stack.value = "none";
    const stackRow = step.rows.findIndex(({ ranks }) => ranks.length === 1 && String(ranks[0]) === this.#stack.value);
    this.#layout = new Layout(step, view, this.#canvas.clientWidth, {
      withResources: this.#resources.checked,
      stackRow,
    });
    drawMarey(this.#canvas, this.#layout, {
      path: this.#path.checked,
      ghost: step.ghosts[this.#ghost.selectedIndex - 1],
      selected: this.#selection?.spots ?? [],
      cursor: this.#cursor,
      brush: this.#brush,
      shorten: this.#shorten,
    });
    const apart = ((view.end - view.start) * step.tick_ns) / 50;
    const ends = [view.start, view.end].map((ticks) => moment(ticks * step.tick_ns, apart, step.duration_ns));
    find("range", HTMLElement).textContent = ends.join(" to ");
    setEnabled("reset", read("zoom") !== null);
  }

  zoomToSelection() {
    this.#earlier.push(this.#layout.view);
    change({ zoom: zoomAround(this.#layout.step, this.#selection?.spots.map(({ bar }) => bar) ?? []) });
  }

  #writeLegend() {
    writeLegend(this.#layout.step, { path: this.#path.checked, ghost: this.#ghost.selectedIndex > 0 });
  }

  /**
   * @param {Span} asked
   * @param {string} [gesture]
   */
  #zoom(asked, gesture) {
    change({ zoom: asZoom(this.#layout.step, asked) }, gesture);
  }

  /**
   * @param {number} factor
   * @param {number} around
   */
  #magnify(factor, around) {
    const { start, end } = this.#layout.view;
    this.#zoom({ start: around - (around - start) / factor, end: around + (end - around) / factor }, "magnifying");
  }

  #followDrags() {
    const canvas = this.#canvas;
    /** @type {number | undefined} */
    let pressedAt;
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      pressedAt = Math.max(event.offsetX, GUTTER);
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", ({ offsetX, offsetY, clientX, clientY }) => {
      const x = Math.max(GUTTER, Math.min(offsetX, this.#layout.right));
      if (pressedAt !== undefined && (this.#brush || Math.abs(x - pressedAt) > 4)) {
        this.#brush = [Math.min(pressedAt, x), Math.max(pressedAt, x)];
        this.draw();
      }
      const spot = this.#brush ? undefined : this.#layout.spotAt(offsetX, offsetY);
      showTooltip(spot ? spotInWords(this.#layout.step, spot, this.#shorten) : [], clientX, clientY);
    });
    canvas.addEventListener("pointerup", () => {
      const [layout, brush] = [this.#layout, this.#brush];
      pressedAt = this.#brush = this.#cursor = undefined;
      this.#wasDragged = brush !== undefined;
      if (!brush) return;
      this.#earlier.push(layout.view);
      this.#zoom({ start: layout.time(brush[0]), end: layout.time(brush[1]) });
      // At the narrowest zoom nothing changes, and the brush must still go.
      if (this.#layout === layout) this.draw();
    });
    canvas.addEventListener("pointercancel", () => {
      pressedAt = this.#brush = undefined;
      this.draw();
    });
    canvas.addEventListener("pointerleave", () => showTooltip([]));
    // A pinch comes as the wheel with Ctrl. The wheel alone scrolls the page.
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      this.#magnify(Math.exp(-event.deltaY / 200), this.#layout.time(event.offsetX));
    });
  }

  /** A double click begins with a click, whose selection it takes back. */
  #followClicks() {
    let first = { gesture: "", select: read("select") };
    this.#canvas.addEventListener("click", ({ offsetX, offsetY, detail, timeStamp }) => {
      if (detail > 1) return;
      first = { gesture: `click at ${timeStamp}`, select: read("select") };
      if (!this.#wasDragged) this.#choose(this.#layout.spotAt(offsetX, offsetY), first.gesture);
    });
    this.#canvas.addEventListener("dblclick", () => {
      const { step } = this.#layout;
      change({ select: first.select, zoom: asZoom(step, this.#earlier.pop() ?? step) }, first.gesture);
    });
  }

  /**
   * @param {Spot | undefined} spot
   * @param {string} [gesture]
   */
  #choose(spot, gesture) {
    change({ select: spot ? keyOfSpot(this.#layout.step, spot) : null }, gesture);
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const { view } = this.#layout;
    const [length, around] = [view.end - view.start, this.#cursor?.bar.start ?? (view.start + view.end) / 2];
    const sideways = (/** @type {number} */ way) => {
      if (!event.shiftKey) return this.#walk(way, 0);
      this.#zoom({ start: view.start + (way * length) / 4, end: view.end + (way * length) / 4 }, "panning");
    };
    /** @type {Record<string, () => void>} */
    const actions = {
      "+": () => this.#magnify(2, around),
      "=": () => this.#magnify(2, around),
      "-": () => this.#magnify(0.5, around),
      0: () => change({ zoom: null }),
      z: () => this.zoomToSelection(),
      "[": () => find("previous", HTMLButtonElement).click(),
      "]": () => find("next", HTMLButtonElement).click(),
      ArrowLeft: () => sideways(-1),
      ArrowRight: () => sideways(1),
      ArrowUp: () => this.#walk(0, -1),
      ArrowDown: () => this.#walk(0, 1),
      Enter: () => this.#choose(this.#cursor),
      Escape: () => {
        this.#cursor = undefined;
        showTooltip([]);
        this.#choose(undefined);
        this.draw();
      },
    };
    if (event.metaKey || event.ctrlKey !== event.altKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  }

  /**
   * Moves the cursor to another bar of its line, or to the nearest in another line.
   * @param {number} across
   * @param {number} down
   */
  #walk(across, down) {
    const [layout, from] = [this.#layout, this.#cursor];
    const lines = layout.rows.flatMap((_, row) => layout.linesOf(row));
    const isCursor = (/** @type {Spot} */ spot) => spot.bar === from?.bar;
    const at = lines.findIndex((line) => line.some(isCursor));
    const line = lines[at < 0 ? 0 : at + down];
    if (!line) return;
    const nearest = least(line, ({ bar }) => Math.abs(bar.start - (from?.bar.start ?? layout.view.start)));
    const to = at >= 0 && across ? line[line.findIndex(isCursor) + across] : nearest;
    if (!to) return;
    this.#cursor = to;
    const { start, end } = layout.view;
    const shift = to.bar.start > end || endOf(to.bar) < start ? to.bar.start - (start + end) / 2 : 0;
    if (shift) this.#zoom({ start: start + shift, end: end + shift }, "panning");
    this.draw();
    const box = this.#canvas.getBoundingClientRect();
    const [x, y] = [Math.max(GUTTER, this.#layout.x(to.bar.start)), this.#layout.stripOf(to)?.bottom ?? 0];
    showTooltip(spotInWords(layout.step, to, this.#shorten), box.left + x, box.top + y);
  }
}
