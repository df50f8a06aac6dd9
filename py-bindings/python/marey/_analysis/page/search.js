// What the search box understands. There are no regular expressions, since one from a link could hang the page.

/**
 * All words must occur, in any order and case. `"a b"` is one word, `-a` must not occur, `a|b` is either, and `*` is
 * anything.
 * @param {string} query
 * @returns {((text: string) => boolean) | undefined} nothing if the query is empty
 */
export function matcher(query) {
  const terms = [];
  for (const [, minus, quoted, word] of query.toLowerCase().matchAll(/(-?)(?:"([^"]*)"?|(\S+))/g)) {
    const options = quoted === undefined ? word.split("|").map((option) => option.split("*")) : [[quoted]];
    const written = options.filter((parts) => parts.join("") !== "");
    if (written.length > 0) terms.push({ isWanted: minus === "", options: written });
  }
  if (terms.length === 0) return undefined;
  return fitsAll.bind(null, terms);
}

/**
 * @param {{isWanted: boolean, options: string[][]}[]} terms
 * @param {string} text
 */
function fitsAll(terms, text) {
  const lower = text.toLowerCase();
  return terms.every(({ isWanted, options }) => options.some((parts) => holdsInOrder(lower, parts)) === isWanted);
}

/**
 * @param {string} text
 * @param {string[]} parts
 */
function holdsInOrder(text, parts) {
  let from = 0;
  for (const part of parts) {
    const at = text.indexOf(part, from);
    if (at < 0) return false;
    from = at + part.length;
  }
  return true;
}
