// Figures with their units, to the same digits as the command line.

/**
 * @param {number} value
 * @param {string[]} units each a thousand times the one before
 */
function scaled(value, units) {
  let power = 0;
  while (power < units.length - 1 && Math.abs(value) >= 999.5 * 1000 ** power) power++;
  const shown = value / 1000 ** power;
  return `${shown.toFixed(power > 0 && Math.abs(shown) < 9.95 ? 1 : 0)} ${units[power]}`;
}

/** @param {number} ns */
export function time(ns) {
  if (ns >= 600e9) {
    const [shown, unit] = ns < 7200e9 ? [ns / 60e9, "min"] : [ns / 3600e9, "h"];
    return `${shown.toFixed(shown < 9.95 ? 1 : 0)} ${unit}`;
  }
  return ns === 0 ? "0" : scaled(ns, Math.abs(ns) < 9999.5e6 ? ["ns", "µs", "ms"] : ["ns", "µs", "ms", "s"]);
}

/**
 * A moment, with the digits that tell it from one that is `apart`.
 * @param {number} ns
 * @param {number} apart
 */
export function moment(ns, apart) {
  const [size, unit] = apart >= 5e8 ? [1e9, "s"] : [1e6, "ms"];
  const digits = Math.max(0, Math.min(6, Math.ceil(-Math.log10(apart / size) - 1e-9)));
  // Rounded twice, to lose the sign of a zero.
  return `${Number((ns / size).toFixed(digits)).toFixed(digits)} ${unit}`;
}

/**
 * @param {number} value
 * @param {string} unit
 */
export function quantity(value, unit) {
  const prefixes = ["", "k", "M", "G", "T", "P"];
  return scaled(
    value,
    prefixes.map((prefix) => prefix + unit),
  );
}

/** @param {number} fraction */
export const percent = (fraction) => `${Math.round(fraction * 100)}%`;

/** @param {string} text */
export const heading = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1)}:`;

/**
 * @param {number} number
 * @param {string} noun
 */
export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
