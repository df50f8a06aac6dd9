// Tables that can be sorted and searched.

import { button, find, make } from "marey/dom.js";
import { percent, quantity, time } from "marey/format.js";

/** @import { Value } from "marey/analysis.js" */
/** @import { Table } from "marey/types.js" */

const PAGE = 15;

/** @type {Record<string, (value: number) => string>} */
const FORMATS = {
  time,
  share: percent,
  count: (value) => value.toLocaleString("en"),
  bytes: (value) => quantity(value, "B"),
  rate: (value) => quantity(value, "B/s"),
};

/** @param {Table[]} tables */
export function showTables(tables) {
  find("tables", HTMLElement).hidden = tables.length === 0;
  if (tables.length === 0) return;
  const [search, more] = [find("search", HTMLInputElement), find("more", HTMLButtonElement)];
  let [table, column, isRising, shown] = [tables[0], -1, false, PAGE];
  const tabs = tables.map((chosen) =>
    button(chosen.name, () => {
      [table, column, shown] = [chosen, -1, PAGE];
      draw();
    }),
  );

  /** @param {number} by */
  function sort(by) {
    [column, isRising] = [by, by === column ? !isRising : table.columns[by][1] === "text"];
    draw();
    find("table", HTMLElement).querySelectorAll("button")[by].focus();
  }

  function draw() {
    const sought = search.value.trim().toLowerCase();
    const fits = (/** @type {Value} */ value) => typeof value === "string" && value.toLowerCase().includes(sought);
    const rows = table.rows.filter((row) => !sought || row.some(fits));
    if (column >= 0) rows.sort((a, b) => compare(a[column], b[column]) * (isRising ? 1 : -1));
    const heads = table.columns.map(([title, unit], at) => {
      const arrow = at === column ? (isRising ? " ▲" : " ▼") : "";
      const head = make(
        "th",
        unit,
        button(title + arrow, () => sort(at)),
      );
      head.ariaSort = at === column ? (isRising ? "ascending" : "descending") : "none";
      return head;
    });
    const line = (/** @type {Value[]} */ row) => make("tr", "", ...row.map((it, at) => cell(it, table.columns[at][1])));
    const body = make("tbody", "", ...rows.slice(0, shown).map(line));
    find("table", HTMLElement).replaceChildren(make("thead", "", make("tr", "", ...heads)), body);
    find("table-note", HTMLElement).textContent = `${rows.length} of ${table.rows.length} rows. ${table.note}`;
    more.hidden = rows.length <= shown;
    for (const [at, tab] of tabs.entries()) tab.ariaPressed = String(tables[at] === table);
  }

  find("table-tabs", HTMLElement).append(...tabs);
  search.addEventListener("input", draw);
  more.addEventListener("click", () => {
    shown *= 4;
    draw();
  });
  draw();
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
 * @param {Value} value
 * @param {string} unit
 */
function cell(value, unit) {
  const made = make("td", unit, typeof value === "number" ? FORMATS[unit](value) : (value ?? "–"));
  if (typeof value === "string") made.title = value;
  return made;
}
