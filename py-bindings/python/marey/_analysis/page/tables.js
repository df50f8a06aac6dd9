// Tables that can be sorted and searched, and whose rows share the selection.

import { change, read, watch } from "marey/address.js";
import { button, find, keepingFocus, make, setEnabled, whenClicked } from "marey/dom.js";
import { percent, quantity, time } from "marey/format.js";
import { matcher } from "marey/search.js";
import { nameKey, subjectOfRow } from "marey/selection.js";

/** @import { Value } from "marey/analysis.js" */
/** @import { Table } from "marey/types.js" */

const PAGE = 15;

/** @type {Record<string, (value: number) => string>} */
const FORMATS = {
  time,
  share: percent,
  count: (value) => value.toLocaleString("en", { maximumFractionDigits: 1 }),
  bytes: (value) => quantity(value, "B"),
  rate: (value) => quantity(value, "B/s"),
  flop_rate: (value) => quantity(value, "FLOP/s"),
};

export class TablesView {
  #search = find("search", HTMLInputElement);
  #shown = PAGE;
  /** @type {Set<string>} The keys of the rows that have a part in the selection. */
  #marked = new Set();
  #tables;
  #shorten;

  /**
   * @param {Table[]} tables
   * @param {(name: string) => string} shorten
   */
  constructor(tables, shorten) {
    this.#tables = tables;
    this.#shorten = shorten;
    find("tables", HTMLElement).hidden = tables.length === 0;
    this.#search.addEventListener("input", () => this.#seek(this.#search.value));
    whenClicked("more", () => {
      this.#shown *= 4;
      this.#draw();
    });
    watch(["tab", "search", "sort"], () => {
      this.#shown = PAGE;
      this.#draw();
    });
  }

  /** @param {Set<string>} keys */
  mark(keys) {
    this.#marked = keys;
    this.#draw();
  }

  get #table() {
    return this.#tables.find((table) => table.name === read("tab")) ?? this.#tables[0];
  }

  /**
   * Turns to another table if only that one has what is sought.
   * @param {string} query
   */
  #seek(query) {
    const finds = (/** @type {Table} */ table) => matchingRows(table, query).length > 0;
    const other = finds(this.#table) ? undefined : this.#tables.find(finds);
    change({ search: query || null, ...(other && { tab: other.name, sort: null }) }, "typing");
  }

  #draw() {
    if (this.#tables.length === 0) return;
    const table = this.#table;
    const query = read("search") ?? "";
    if (this.#search.value !== query) this.#search.value = query;
    const rows = sorted(table, matchingRows(table, query));
    const isMarked = (/** @type {Value[]} */ row) => this.#marked.has(nameKey(...subjectOfRow(table, row)));
    const further = this.#marked.size > 0 ? rows.slice(this.#shown).filter(isMarked).slice(0, PAGE) : [];
    const lines = [...rows.slice(0, this.#shown), ...further].map((row) => this.#line(table, row));
    const parts = [
      make("thead", "", headings(table)),
      make("tbody", "", ...lines),
      make("tfoot", "", totals(table, rows)),
    ];
    keepingFocus(find("tables", HTMLElement), () => {
      find("table", HTMLElement).replaceChildren(...parts);
      find("table-tabs", HTMLElement).replaceChildren(...this.#tables.map((it) => tab(it, it === table, query)));
    });
    find("table-note", HTMLElement).textContent = `${rows.length} of ${table.rows.length} rows. ${table.note}`;
    setEnabled("more", rows.length > this.#shown);
  }

  /**
   * @param {Table} table
   * @param {Value[]} row
   */
  #line(table, row) {
    const key = nameKey(...subjectOfRow(table, row));
    const isSelected = key === read("select");
    const name = button(this.#shorten(String(row[0] ?? "–")), () => change({ select: isSelected ? null : key }));
    name.title = String(row[0]);
    name.ariaPressed = String(isSelected);
    name.dataset.key = `row ${table.rows.indexOf(row)}`;
    const figures = row.slice(1).map((value, at) => cell(value, table.columns[at + 1].unit));
    return make("tr", isSelected || this.#marked.has(key) ? "marked" : "", make("td", "text", name), ...figures);
  }
}

/**
 * @param {Table} table
 * @param {string} query
 */
function matchingRows({ rows }, query) {
  const fits = matcher(query);
  return fits ? rows.filter((row) => fits(row.filter((value) => typeof value === "string").join("\n"))) : rows;
}

/**
 * The address has a column's key, after a minus if the largest comes first.
 * @param {Table} table
 * @param {Value[][]} rows
 */
function sorted({ columns }, rows) {
  const order = read("sort") ?? "";
  const at = columns.findIndex(({ key }) => key === order.replace(/^-/, ""));
  return at < 0 ? rows : [...rows].sort((a, b) => compare(a[at], b[at]) * (order.startsWith("-") ? -1 : 1));
}

/**
 * @param {Value} a
 * @param {Value} b
 */
function compare(a, b) {
  if (typeof a === "string" || typeof b === "string") return String(a ?? "").localeCompare(String(b ?? ""));
  return (a ?? -1) - (b ?? -1);
}

/**
 * @param {Table} table
 * @param {boolean} isOpen
 * @param {string} query
 */
function tab(table, isOpen, query) {
  const found = matcher(query) ? ` (${matchingRows(table, query).length})` : "";
  const made = button(table.name + found, () => change({ tab: table.name, sort: null }));
  made.ariaPressed = String(isOpen);
  made.dataset.key = `tab ${table.name}`;
  return made;
}

/** @param {Table} table */
function headings({ columns }) {
  const line = make("tr", "");
  for (const { key, title, unit } of columns) {
    const [isRising, isFalling] = [read("sort") === key, read("sort") === `-${key}`];
    const next = isFalling || (unit === "text" && !isRising) ? key : `-${key}`;
    const sorter = button(title + (isRising ? " ▲" : isFalling ? " ▼" : ""), () => change({ sort: next }));
    sorter.dataset.key = `column ${key}`;
    const heading = make("th", unit, sorter);
    heading.ariaSort = isRising ? "ascending" : isFalling ? "descending" : "none";
    line.append(heading);
  }
  return line;
}

/**
 * Of all the rows that were found, shown or not.
 * @param {Table} table
 * @param {Value[][]} rows
 */
function totals({ columns }, rows) {
  const sum = (/** @type {number} */ at) => rows.reduce((total, row) => total + Number(row[at]), 0);
  const cells = columns.map(({ unit, is_summed: isSummed }, at) => cell(isSummed ? sum(at) : "", unit));
  return make("tr", "", cell("total", "text"), ...cells.slice(1));
}

/**
 * @param {Value} value
 * @param {string} unit
 */
const cell = (value, unit) => make("td", unit, typeof value === "number" ? FORMATS[unit](value) : (value ?? "–"));
