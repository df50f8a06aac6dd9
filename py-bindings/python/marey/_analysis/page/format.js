// Figures with their units, to the same digits as the command line.

/**
 * Like `toFixed`, but an exact half goes to the even digit, as in Rust.
 * @param {number} value
 * @param {number} digits 0 or 1
 */
function rounded(value, digits) {
  const shifted = value * 10 ** digits;
  const isHalf = Number.isInteger(value * 4) && Math.abs(shifted % 1) === 0.5;
  return (isHalf ? (2 * Math.round(shifted / 2)) / 10 ** digits : value).toFixed(digits);
}

/**
 * @param {number} value
 * @param {string[]} units each a thousand times the one before
 */
function scaled(value, units) {
  let power = 0;
  while (power < units.length - 1 && Math.abs(value) >= 999.5 * 1000 ** power) power++;
  const shown = value / 1000 ** power;
  return `${rounded(shown, power > 0 && Math.abs(shown) < 9.95 ? 1 : 0)} ${units[power]}`;
}

/** @param {number} ns */
export function time(ns) {
  if (ns >= 600e9) {
    const [shown, unit] = ns < 7200e9 ? [ns / 60e9, "min"] : [ns / 3600e9, "h"];
    return `${rounded(shown, shown < 9.95 ? 1 : 0)} ${unit}`;
  }
  return ns === 0 ? "0" : scaled(ns, Math.abs(ns) < 9999.5e6 ? ["ns", "us", "ms"] : ["ns", "us", "ms", "s"]);
}

/** @type {Record<string, number>} */
const NS_IN = { ns: 1, us: 1e3, ms: 1e6, s: 1e9, min: 60e9, h: 3600e9 };

/** @param {number} ns */
const unitOf = (ns) => time(Math.max(ns, 1)).split(" ")[1];

/**
 * A moment, with the digits that tell it from one that is `apart`, in the unit that the `whole` is written in.
 * @param {number} ns
 * @param {number} apart
 * @param {number} whole
 */
export function moment(ns, apart, whole) {
  const unit = unitOf(whole);
  const digits = Math.max(0, Math.min(9, Math.ceil(-Math.log10(apart / NS_IN[unit]) - 1e-9)));
  // Rounded twice, to lose the sign of a zero.
  return `${Number((ns / NS_IN[unit]).toFixed(digits)).toFixed(digits)} ${unit}`;
}

/**
 * To 1, 2 or 5 times a power of ten.
 * @param {number} value
 */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 5].find((factor) => power * factor >= value) ?? 10);
}

/**
 * Round times for an axis, all in nanoseconds.
 * @param {number} from
 * @param {number} to
 * @param {number} leastApart
 * @param {number} whole whose unit the labels have
 */
export function timeTicks(from, to, leastApart, whole = to) {
  const size = NS_IN[unitOf(whole)];
  const apart = size * roundUp(leastApart / size);
  const ticks = [];
  for (let at = Math.ceil(from / apart); apart > 0 && at * apart <= to; at++) {
    ticks.push({ ns: at * apart, label: moment(at * apart, apart, whole) });
  }
  return ticks;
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
export const percent = (fraction) => `${rounded(fraction * 100, 0)}%`;

/** @param {string} text */
export const heading = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1)}:`;

/**
 * @param {number} number
 * @param {string} noun
 */
export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
