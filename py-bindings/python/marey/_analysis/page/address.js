// The state of the view. It is kept in the address, so that reload, Back and a link restore it.
// Anyone can write an address, so a value is only ever looked up or read as a number.

/** @typedef {Record<string, string | number | null>} Values */

/** Browsers ignore or refuse a flood of changes to the address. */
const PAUSE_MS = 120;
/** A notebook's frame has no address of its own, and its history is the notebook's. */
const HAS_ADDRESS = location.protocol !== "about:";

let state = new URLSearchParams(location.hash.slice(1));
/** @type {{keys: string[], act: () => void}[]} */
const watchers = [];
/** @type {string | undefined} */
let lastGesture;
/** @type {number | undefined} */
let pendingWrite;

/** @param {string} key */
export const read = (key) => state.get(key);

/**
 * A null removes its key.
 * @param {Values} values
 * @param {string} [gesture] successive changes of one gesture, such as typing, are undone together by Back
 */
export function change(values, gesture) {
  const next = new URLSearchParams(state);
  for (const [key, value] of Object.entries(values)) {
    if (value === null) next.delete(key);
    else next.set(key, String(value));
  }
  if (String(next) === String(state)) return;
  if (HAS_ADDRESS) write(next, gesture !== undefined && gesture === lastGesture);
  lastGesture = gesture;
  apply(next);
}

/**
 * @param {string[]} keys
 * @param {() => void} act is called after any of them has changed
 */
export function watch(keys, act) {
  watchers.push({ keys, act });
}

/**
 * Keeps a checkbox or a list of options the same as a key. What it shows now is the default.
 * @param {HTMLInputElement | HTMLSelectElement} control
 * @param {string} key
 */
export function bind(control, key) {
  const shown = () => (control instanceof HTMLSelectElement ? control.value : control.checked ? "on" : "off");
  const usual = shown();
  const show = () => {
    const value = read(key) ?? usual;
    if (control instanceof HTMLInputElement) control.checked = value === "on";
    else control.value = [...control.options].some((option) => option.value === value) ? value : usual;
  };
  control.addEventListener("change", () => change({ [key]: shown() === usual ? null : shown() }));
  // Before the views, which read the control.
  watchers.unshift({ keys: [key], act: show });
  show();
}

/**
 * @param {URLSearchParams} next
 * @param {boolean} replaces
 */
function write(next, replaces) {
  const wasPending = pendingWrite !== undefined;
  clearTimeout(pendingWrite);
  pendingWrite = undefined;
  if (replaces) {
    pendingWrite = setTimeout(() => {
      pendingWrite = undefined;
      history.replaceState(null, "", `#${next}`);
    }, PAUSE_MS);
    return;
  }
  if (wasPending) history.replaceState(null, "", `#${state}`);
  history.pushState(null, "", `#${next}`);
}

/** @param {URLSearchParams} next */
function apply(next) {
  const before = state;
  state = next;
  for (const { keys, act } of watchers) {
    if (keys.some((key) => before.get(key) !== next.get(key))) act();
  }
}

addEventListener("hashchange", () => {
  clearTimeout(pendingWrite);
  pendingWrite = lastGesture = undefined;
  apply(new URLSearchParams(location.hash.slice(1)));
});
