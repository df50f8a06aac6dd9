// The Marey graph's state, and what the pointer and the keys do to it.

import { find, showTooltip } from "marey/dom.js";
import { moment } from "marey/format.js";
import { drawMarey } from "marey/marey-draw.js";
import { GUTTER, Layout, least } from "marey/marey-layout.js";
import { spotInWords, writeLegend } from "marey/marey-words.js";

/** @import { Spot } from "marey/marey-layout.js" */
/** @import { Span } from "marey/analysis.js" */
/** @import { LaneName, Step } from "marey/types.js" */

const NARROWEST_TICKS = 20;

export class MareyView {
  #canvas = find("marey-canvas", HTMLCanvasElement);
  #path = find("show-path", HTMLInputElement);
  #resources = find("show-resources", HTMLInputElement);
  #ghost = find("ghost", HTMLSelectElement);
  /** @type {Span[]} The zooms that a double click goes back through. */
  #earlier = [];
  /** @type {((band: number) => boolean) | undefined} */
  #isSelected;
  /** @type {Spot | undefined} */
  #cursor;
  /** @type {[number, number] | undefined} */
  #brush;
  #layout;

  /**
   * @param {Step} step
   * @param {(band: number | undefined) => void} onSelect
   */
  constructor(step, onSelect) {
    this.onSelect = onSelect;
    this.#layout = new Layout(step, step, 0, false);
    for (const input of [this.#path, this.#resources, this.#ghost]) input.addEventListener("change", () => this.draw());
    find("reset", HTMLButtonElement).addEventListener("click", () => this.#zoom(this.#layout.step));
    this.#canvas.addEventListener("keydown", (event) => this.#press(event));
    this.#canvas.addEventListener("blur", () => showTooltip([]));
    this.#resources.checked = step.rows.length === 1;
    this.#followPointer();
    this.show(step);
  }

  /** @param {Step} step */
  show(step) {
    [this.#earlier, this.#isSelected, this.#cursor] = [[], undefined, undefined];
    find("resources-label", HTMLElement).hidden = step.rows.every((row) => row.memory.length + row.flops.length === 0);
    showTooltip([]);
    this.#layout = new Layout(step, step, 0, false);
    this.draw();
  }

  /**
   * Zooms out if none of it is in view.
   * @param {((band: number) => boolean) | undefined} isSelected
   */
  select(isSelected) {
    const { step, view } = this.#layout;
    const cells = step.rows.flatMap((row) => row.cells.filter((cell) => isSelected?.(cell.band)));
    const isInView = cells.some((cell) => cell.start <= view.end && cell.start + cell.length >= view.start);
    this.#isSelected = isSelected;
    this.draw(isInView || cells.length === 0 ? view : step);
  }

  draw(view = this.#layout.view) {
    const { step } = this.#layout;
    this.#layout = new Layout(step, view, this.#canvas.clientWidth, this.#resources.checked);
    drawMarey(this.#canvas, this.#layout, {
      path: this.#path.checked,
      ghost: step.ghosts[this.#ghost.selectedIndex - 1],
      isSelected: this.#isSelected,
      cursor: this.#cursor,
      brush: this.#brush,
    });
    writeLegend(step, this.#resources.checked);
    const apart = ((view.end - view.start) * step.tick_ns) / 50;
    const ends = [view.start, view.end].map((ticks) => moment(ticks * step.tick_ns, apart));
    find("range", HTMLElement).textContent = ends.join(" to ");
    find("reset", HTMLButtonElement).disabled = view.end - view.start >= step.end - step.start;
  }

  /** @param {Span} asked */
  #zoom(asked) {
    const { step } = this.#layout;
    const length = Math.min(Math.max(asked.end - asked.start, NARROWEST_TICKS), step.end - step.start);
    const start = Math.max(step.start, Math.min(asked.start, step.end - length));
    this.draw({ start, end: start + length });
  }

  /**
   * @param {number} factor
   * @param {number} around
   */
  #magnify(factor, around) {
    const { start, end } = this.#layout.view;
    this.#zoom({ start: around - (around - start) / factor, end: around + (end - around) / factor });
  }

  #followPointer() {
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
      showTooltip(spot ? spotInWords(this.#layout.step, spot) : [], clientX, clientY);
    });
    canvas.addEventListener("pointerup", ({ offsetX, offsetY }) => {
      const [layout, brush, wasPressed] = [this.#layout, this.#brush, pressedAt !== undefined];
      pressedAt = this.#brush = this.#cursor = undefined;
      if (brush) {
        this.#earlier.push(layout.view);
        this.#zoom({ start: layout.time(brush[0]), end: layout.time(brush[1]) });
      } else if (wasPressed) {
        this.#choose(layout.spotAt(offsetX, offsetY));
      }
    });
    canvas.addEventListener("pointercancel", () => {
      pressedAt = this.#brush = undefined;
      this.draw();
    });
    canvas.addEventListener("pointerleave", () => showTooltip([]));
    canvas.addEventListener("dblclick", () => {
      this.#choose(undefined);
      this.#zoom(this.#earlier.pop() ?? this.#layout.step);
    });
    // A pinch comes as the wheel with Ctrl. The wheel alone scrolls the page.
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      this.#magnify(Math.exp(-event.deltaY / 200), this.#layout.time(event.offsetX));
    });
  }

  /** @param {Spot | undefined} spot */
  #choose(spot) {
    this.onSelect(spot && "band" in spot.bar ? spot.bar.band : undefined);
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const { view, step } = this.#layout;
    const [length, around] = [view.end - view.start, this.#cursor?.bar.start ?? (view.start + view.end) / 2];
    const sideways = (/** @type {number} */ way) => {
      if (!event.shiftKey) return this.#walk(way, 0);
      this.#zoom({ start: view.start + (way * length) / 4, end: view.end + (way * length) / 4 });
    };
    /** @type {Record<string, () => void>} */
    const actions = {
      "+": () => this.#magnify(2, around),
      "=": () => this.#magnify(2, around),
      "-": () => this.#magnify(0.5, around),
      0: () => this.#zoom(step),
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
      },
    };
    if (event.metaKey || (event.ctrlKey && !event.altKey) || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  }

  /**
   * Moves the cursor to another bar of its lane, or to the nearest in another lane.
   * @param {number} across
   * @param {number} down
   */
  #walk(across, down) {
    const [layout, from] = [this.#layout, this.#cursor];
    const names = /** @type {LaneName[]} */ (["host", "work", "calls"]);
    const all = layout.rows.flatMap((_, row) => names.map((lane) => ({ row, lane, bars: layout.bars(row, lane) })));
    const lanes = all.filter((lane) => lane.bars.length > 0);
    const at = lanes.findIndex((it) => it.row === from?.row && it.lane === from.lane);
    const to = lanes[from ? at + down : 0];
    if (!to) return;
    const nearest = least(to.bars, (bar) => Math.abs(bar.start - (from?.bar.start ?? layout.view.start)));
    const bar = from && across ? to.bars[to.bars.indexOf(from.bar) + across] : nearest;
    if (!bar) return;
    this.#cursor = { row: to.row, lane: to.lane, bar };
    const { start, end } = layout.view;
    const shift = bar.start > end || bar.start + bar.length < start ? bar.start - (start + end) / 2 : 0;
    this.#zoom({ start: start + shift, end: end + shift });
    const box = this.#canvas.getBoundingClientRect();
    const [x, y] = [Math.max(GUTTER, this.#layout.x(bar.start)), this.#layout.rows[to.row][to.lane].bottom];
    showTooltip(spotInWords(layout.step, this.#cursor), box.left + x, box.top + y);
  }
}
