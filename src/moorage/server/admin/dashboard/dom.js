// Building the page. Every string becomes a text node, so no name, log line or answer is ever read as markup.

const byId = (id) => document.getElementById(id);

function el(tag, { style = {}, ...attributes } = {}, ...children) {
  const isDrawing = tag === "svg" || tag === "path";
  const element = isDrawing ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value) element.setAttribute(name, value);
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

// Children that have not changed stay, and with them the reader's selection and tooltip.
function show(parent, children) {
  const old = [...parent.children];
  children.forEach((child, index) => {
    if (!old[index]) parent.append(child);
    else if (!old[index].isEqualNode(child)) old[index].replaceWith(child);
  });
  old.slice(children.length).forEach((child) => child.remove());
}

function offer(select, names) {
  const chosen = select.value;
  show(select, names.map((name) => el("option", { value: name }, name)));
  if (names.includes(chosen)) select.value = chosen;
}

// Follows the end of a box as it grows, unless the reader has scrolled back.
function growing(box, change) {
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}

const HUES = [250, 165, 305, 65, 205, 350, 125, 280];
const hues = new Map();

function tinted(model, style = {}) {
  if (!hues.has(model)) hues.set(model, HUES[hues.size % HUES.length]);
  return { "data-hue": "true", style: { ...style, "--hue": hues.get(model) } };
}

const NONE = "–";
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const count = (number) => (number == null ? NONE : Math.round(number).toLocaleString("en"));
const rate = (number) => (number && number < 10 ? number.toFixed(1) : count(number));
const percent = (share) => (share == null ? NONE : `${Math.round(share * 100)}%`);
const gib = (bytes) => (bytes / 2 ** 30).toFixed(1);
const duration = (seconds) => (seconds == null ? NONE : seconds < 1 ? `${count(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);
const nameOf = (replica) => `${replica.model}/${replica.index}`;
const liveOf = (overview, replica) => (replica.state === "ready" && overview.endpoints[nameOf(replica)]) || {};

// The address is relative, so that the page also works under a proxy's prefix.
function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}`, "Content-Type": "application/json" };
  return fetch(path, { headers, signal: AbortSignal.timeout(10_000), ...options });
}
