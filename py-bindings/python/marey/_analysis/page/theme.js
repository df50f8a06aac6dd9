// The colours of kinds come from the Python package, whose plots share them.

import { find } from "marey/dom.js";

/** @type {Record<string, [colour: string, words: string]>} */
const KINDS = JSON.parse(find("palette", HTMLScriptElement).text);

/** @param {string} kind */
export const colour = (kind) => KINDS[kind][0];

/** @param {string} kind */
export const words = (kind) => KINDS[kind][1];

/** @param {Set<string>} kinds */
export const inOrder = (kinds) => Object.keys(KINDS).filter((kind) => kinds.has(kind));

/** @typedef {Record<"paper" | "panel" | "ink" | "quiet" | "line", string>} Tones */

/** @returns {Tones} */
export function tones() {
  const style = getComputedStyle(document.documentElement);
  const tone = (/** @type {string} */ name) => style.getPropertyValue(`--${name}`).trim();
  return { paper: tone("paper"), panel: tone("panel"), ink: tone("ink"), quiet: tone("quiet"), line: tone("line") };
}

/** @param {() => void} redraw */
export function followTheme(redraw) {
  const [root, system] = [document.documentElement, matchMedia("(prefers-color-scheme: dark)")];
  for (const kind of ["blame", "waiting"]) root.style.setProperty(`--${kind}`, colour(kind));
  root.dataset.theme = system.matches ? "dark" : "light";
  const change = (/** @type {boolean} */ isDark) => {
    root.dataset.theme = isDark ? "dark" : "light";
    redraw();
  };
  system.addEventListener("change", () => change(system.matches));
  find("theme", HTMLButtonElement).addEventListener("click", () => change(root.dataset.theme !== "dark"));
}
