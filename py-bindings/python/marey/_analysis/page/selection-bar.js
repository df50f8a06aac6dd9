// The bar at the foot of the window, which says what is selected and acts on it.

import { change } from "marey/address.js";
import { find, setEnabled, whenClicked } from "marey/dom.js";
import { count } from "marey/format.js";

/** @import { Selection } from "marey/selection.js" */
/** @import { Step } from "marey/types.js" */

/** @param {() => void} zoomToSelection */
export function connectSelectionBar(zoomToSelection) {
  whenClicked("zoom-to", zoomToSelection);
  whenClicked("copy-name", copyName);
  whenClicked("clear", () => {
    change({ select: null });
    find("marey-canvas", HTMLElement).focus({ preventScroll: true });
  });
}

/**
 * @param {Step} step
 * @param {Selection | undefined} selection
 */
export function showSelection(step, selection) {
  find("selection-bar", HTMLElement).hidden = !selection;
  find("selection", HTMLElement).textContent = selection ? `Selected: ${selection.title}` : "";
  if (!selection) return;
  const { name = "", title, spots, whyNone = "" } = selection;
  const rows = [...new Set(spots.map((spot) => spot.row))];
  const where = rows.length === 1 ? `on ${step.rows[rows[0]].label}` : `in ${count(rows.length, "row")}`;
  find("selection-note", HTMLElement).textContent =
    spots.length > 0
      ? `${count(spots.length, "bar")} ${where} in step ${step.step}`
      : `Step ${step.step} shows none of it. ${whyNone}`;
  const whole = find("whole-name", HTMLElement);
  whole.textContent = name;
  whole.hidden = title.includes(name);
  find("copy-name", HTMLElement).textContent = "Copy name";
  setEnabled("zoom-to", spots.length > 0);
  setEnabled("copy-name", name !== "");
}

async function copyName() {
  const whole = find("whole-name", HTMLElement);
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(whole.textContent ?? "");
  } catch {
    // A notebook's frame may not use the clipboard, but it may copy what is marked.
    whole.hidden = false;
    getSelection()?.selectAllChildren(whole);
    isCopied = document.execCommand("copy");
  }
  find("copy-name", HTMLElement).textContent = isCopied ? "Copied" : "Now press Ctrl+C";
}
