// Builds elements. Strings become text nodes, so nothing that a user has named is ever read as HTML.

const SVG = new Set(["svg", "path", "line"]);

/** `what` is a tag with its classes, as in "div.row". Attributes that start with "on" are listeners. */
export function el(what, attributes = {}, ...children) {
  const [tag, ...classes] = what.split(".");
  const made = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  made.classList.add(...classes.map((name) => `blockstride-${name}`));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else made.setAttribute(name, value);
  }
  return fill(made, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(2).filter(Boolean));
  return element;
}

/** Calls `action` before a callback of the frontend's, which others may have set too. */
export function before(owner, name, action) {
  const earlier = owner[name];
  owner[name] = function (...args) {
    action(...args);
    return earlier?.apply(this, args);
  };
}

export const nextFrame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const seconds = (count) => `${count.toFixed(count < 10 ? 1 : 0)} s`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const gigabytes = (bytes) => `${(bytes / 2 ** 30).toFixed(1)} GB`;
export const notices = (texts) => texts.filter(Boolean).map((text) => el("p.notice", {}, text));
export const key = (kind, text) => el("span.key", {}, el(`i.${kind}`), text);
