// Short forms of names, for the eye and for the address.

const LONGEST_PLAIN = 60;
const USUAL_HINTS = 2;

/**
 * A few letters that stand for a text in the address. This is FNV-1a.
 * @param {string} text
 */
export function digest(text) {
  let hash = 0x811c9dc5;
  for (let at = 0; at < text.length; at++) hash = Math.imul(hash ^ text.charCodeAt(at), 0x01000193);
  return (hash >>> 0).toString(36);
}

/**
 * Shortens the names of templated kernels to their function, and the arguments that tell each from the others.
 * @param {string[]} names
 * @returns {Map<string, string>} no two values are the same
 */
export function shortNames(names) {
  /** @type {Map<string, {name: string, words: string[]}[]>} */
  const families = new Map();
  for (const name of new Set(names)) {
    const plain = withoutNamespaces(name);
    const cut = plain.search(/\S[<(]/) + 1;
    if (name.length <= LONGEST_PLAIN || cut === 0) continue;
    const family = families.get(plain.slice(0, cut)) ?? [];
    family.push({ name, words: [...new Set(plain.slice(cut).match(/\w+/g))] });
    families.set(plain.slice(0, cut), family);
  }
  const short = new Map();
  const taken = new Set(names);
  for (const [stem, family] of families) {
    const sets = family.map(({ words }) => new Set(words));
    for (const [at, { name, words }] of family.entries()) {
      const others = sets.filter((_, other) => other !== at);
      const wanted = `${stem}<${[...tellingWords(words, others), "…"].join(", ")}>`;
      let text = wanted;
      for (let number = 2; taken.has(text); number++) text = `${wanted} #${number}`;
      taken.add(text);
      short.set(name, text);
    }
  }
  return short;
}

/** @param {string} name */
function withoutNamespaces(name) {
  return name
    .replace(/^void /, "")
    .replaceAll("(anonymous namespace)::", "")
    .replace(/\b\w+::/g, "");
}

/**
 * The rarest of a name's words, and as many more as set it apart.
 * @param {string[]} words
 * @param {Set<string>[]} others the words of each other name of its function
 */
function tellingWords(words, others) {
  const sharing = new Map(words.map((word) => [word, others.filter((other) => other.has(word)).length]));
  const rarity = (/** @type {string} */ word) => sharing.get(word) ?? 0;
  const chosen = new Set();
  let alike = others;
  for (const word of [...words].sort((a, b) => rarity(a) - rarity(b) || b.length - a.length)) {
    const stillAlike = alike.filter((other) => other.has(word));
    if (stillAlike.length < alike.length || (chosen.size < USUAL_HINTS && word.length > 8)) chosen.add(word);
    alike = stillAlike;
  }
  return words.filter((word) => chosen.has(word));
}

/**
 * A function as the table has it, which is without its line.
 * @param {string} frame such as `load (data.py:12)`
 */
export const withoutLine = (frame) => frame.replace(/:\d+\)$/, ")");

/** @param {string} frame */
export const withoutFile = (frame) => frame.split(" (")[0];
