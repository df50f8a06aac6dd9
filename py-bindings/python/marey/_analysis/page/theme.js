// The colours and the words of kinds come from the Python package, whose plots share them.

import { find, legendEntry } from "marey/dom.js";

/**
 * @type {{
 *   kinds: Record<string, [colour: string, words: string, meaning: string]>,
 *   memory: Record<string, [words: string, kind: string]>,
 * }}
 */
const { kinds: KINDS, memory: MEMORY } = JSON.parse(find("palette", HTMLScriptElement).text);

export const ALL_KINDS = Object.keys(KINDS);

/** @param {string} kind */
export const colour = (kind) => KINDS[kind][0];

/** @param {string} kind */
export const words = (kind) => KINDS[kind][1];

/** @param {string} kind */
export const meaning = (kind) => KINDS[kind][2];

/** @param {Set<string>} kinds */
export const inOrder = (kinds) => ALL_KINDS.filter((kind) => kinds.has(kind));

/** @param {string} kind */
export function kindEntry(kind) {
  const entry = legendEntry(colour(kind), words(kind));
  entry.title = meaning(kind);
  return entry;
}

/** @param {string} part a category or a pool of memory */
export const memoryPart = (part) => ({ name: MEMORY[part][0], tint: colour(MEMORY[part][1]) });

const TONES = /** @type {const} */ (["paper", "panel", "ink", "quiet", "line", "python", "spans"]);

/** @typedef {Record<(typeof TONES)[number], string>} Tones */

/** @returns {Tones} */
export function tones() {
  const style = getComputedStyle(document.documentElement);
  const entries = TONES.map((name) => [name, style.getPropertyValue(`--${name}`).trim()]);
  return /** @type {Tones} */ (Object.fromEntries(entries));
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
