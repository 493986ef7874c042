// What pages are made of. Text only ever becomes text nodes, so nothing that a sandbox wrote can be markup.

// Control characters but for tabs and line ends, and the marks that reorder text.
const INVISIBLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u200e\u200f\u202a-\u202e\u2066-\u2069]/g;
const escaped = (text) => String(text).replace(INVISIBLE, (each) => `\\u{${each.codePointAt(0).toString(16)}}`);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== null && value !== false) element.setAttribute(name, value);
  }
  const present = children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false);
  element.append(...present.map((child) => (child instanceof Node ? child : escaped(child))));
  return element;
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const count = (value) => value.toLocaleString("en");
export const number = (value) => (value === null ? "" : String(Number(value.toPrecision(3))));
export const size = (mb) => (mb < 1024 ? `${mb} MiB` : `${count(Number((mb / 1024).toFixed(1)))} GiB`);
export const clock = (when) => new Date(when).toLocaleTimeString("en-GB");

export function span(ms) {
  if (ms === null) return "";
  for (const [unit, each] of [["d", 864e5], ["h", 36e5], ["min", 6e4], ["s", 1e3]]) {
    if (ms >= each) return `${Number((ms / each).toFixed(1))} ${unit}`;
  }
  return `${number(ms)} ms`;
}

export const ago = (when) => h("time", { title: when }, `${span(Math.max(1000, Date.now() - new Date(when)))} ago`);
export const to = (page, name, query) =>
  `#/${page}${name ? `/${encodeURIComponent(name)}` : ""}${query ? `?${new URLSearchParams(query)}` : ""}`;
export const sandboxLink = (id) => id && h("a", { class: "id", href: to("sandbox", id) }, id);
export const runLink = (name) => name && h("a", { href: to("run", name) }, name);
export const state = (name) => h("span", { class: `state ${name}` }, name);
export const labels = (pairs) => Object.entries(pairs).map(([key, value]) => h("span", { class: "label" }, `${key}=${value}`));
export const card = (title, ...content) => h("section", {}, title && h("h2", {}, title), content);
export const empty = (text, command) => h("p", { class: "empty" }, text, command && [" ", h("code", {}, command)]);
export const tiles = (pairs) =>
  h("dl", { class: "tiles" }, Object.entries(pairs).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));

export function meter(share) {
  const filled = h("span");
  filled.style.width = `${100 * Math.min(1, Math.max(0, share || 0))}%`;
  return h("span", { class: "meter" }, filled);
}

export function table(columns, rows, ifEmpty) {
  if (!rows.length) return ifEmpty;
  const head = h("tr", {}, Object.keys(columns).map((name) => h("th", {}, name)));
  const body = rows.map((row) => h("tr", {}, Object.values(columns).map((cell) => h("td", {}, cell(row)))));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, body));
}

// Links to the first and the next page of the list that `route` shows.
export function pager(route, next) {
  const { from, ...rest } = route.query;
  const link = (text, query) => h("a", { href: to(route.page, route.name, query) }, text);
  return Boolean(from || next) && h("p", { class: "bar pager" }, from && link("First page", rest), next && link("Next page", { ...rest, from: next }));
}

export function keyForm(label, onKey) {
  const input = h("input", { type: "password", required: "", autocomplete: "off", "aria-label": label, placeholder: label });
  const submit = (event) => {
    event.preventDefault();
    onKey(input.value);
  };
  return h("form", { submit }, input, h("button", {}, "Use this key"));
}
