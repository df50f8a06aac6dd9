// Everything that reaches the document passes through here as text, never as markup.

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 */
export function find(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new Error(`the page lacks its part "${id}"`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
export function make(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/**
 * @param {string} text
 * @param {() => void} action
 */
export function button(text, action) {
  const made = make("button", "", text);
  made.type = "button";
  made.addEventListener("click", action);
  return made;
}

/**
 * @param {string} background
 * @param {string} text
 */
export function legendEntry(background, text) {
  const swatch = make("i", "");
  swatch.style.background = background;
  return make("span", "", swatch, text);
}

/**
 * @param {string} tone
 * @param {string} text
 */
export const legendLine = (tone, text) => legendEntry(`linear-gradient(${tone} 0 0) center / 100% 2px no-repeat`, text);

/**
 * A button that is really disabled would drop the keyboard's focus, so it is only marked as that.
 * @param {string} id
 * @param {boolean} isEnabled
 */
export function setEnabled(id, isEnabled) {
  find(id, HTMLButtonElement).setAttribute("aria-disabled", String(!isEnabled));
}

/**
 * @param {string} id
 * @param {() => void} action
 */
export function whenClicked(id, action) {
  const found = find(id, HTMLButtonElement);
  found.addEventListener("click", () => found.getAttribute("aria-disabled") !== "true" && action());
}

/**
 * Gives the focus back to the new button that has the `data-key` of the one that had it.
 * @param {HTMLElement} holder
 * @param {() => void} replaceButtons
 */
export function keepingFocus(holder, replaceButtons) {
  const key = holder.contains(document.activeElement) && document.activeElement?.getAttribute("data-key");
  replaceButtons();
  if (key) [...holder.querySelectorAll("button")].find((it) => it.dataset.key === key)?.focus({ preventScroll: true });
}

/**
 * @param {HTMLElement} element
 * @param {() => string[]} lines
 */
export function hoverText(element, lines) {
  element.addEventListener("pointermove", (event) => showTooltip(lines(), event.clientX, event.clientY));
  element.addEventListener("pointerleave", () => showTooltip([]));
  element.addEventListener("click", () => showTooltip([]));
}

/**
 * With no lines it hides the tooltip.
 * @param {string[]} lines
 */
export function showTooltip(lines, x = 0, y = 0) {
  const tooltip = find("tooltip", HTMLElement);
  tooltip.replaceChildren(...lines.map((line) => make("p", "", line)));
  tooltip.hidden = lines.length === 0;
  tooltip.style.left = "0";
  const above = y + 18 + tooltip.offsetHeight > innerHeight;
  tooltip.style.top = `${Math.max(0, above ? y - 10 - tooltip.offsetHeight : y + 18)}px`;
  tooltip.style.left = `${Math.max(0, Math.min(x + 12, innerWidth - tooltip.offsetWidth - 24))}px`;
}

/**
 * Clears a canvas, and sizes it for the screen's density as far as browsers allow.
 * @param {HTMLCanvasElement} canvas
 * @param {number} height
 */
export function blankCanvas(canvas, height) {
  const density = Math.min(devicePixelRatio, 16000 / height);
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(canvas.clientWidth * density);
  canvas.height = Math.round(height * density);
  const pen = canvas.getContext("2d");
  if (!pen) throw new Error("this browser cannot draw on a canvas");
  pen.scale(density, density);
  pen.textBaseline = "middle";
  return pen;
}

/**
 * Writes as much of a text as fits.
 * @param {CanvasRenderingContext2D} pen
 * @param {string} text
 * @param {number} x
 * @param {number} y
 * @param {number} room
 */
export function writeFitting(pen, text, x, y, room) {
  let shown = text.slice(0, Math.ceil(room / 3));
  while (shown.length > 1 && pen.measureText(shown).width > room) shown = `${shown.slice(0, -2)}…`;
  pen.fillText(shown, x, y);
}

/** @param {number} size */
export const font = (size, weight = 400) => `${weight} ${size}px system-ui, sans-serif`;

/**
 * One of the page's packed parts.
 * @param {string} id
 */
export function unpack(id) {
  const text = atob(find(id, HTMLScriptElement).text);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}
