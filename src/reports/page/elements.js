// Making elements and wording numbers. Strings only ever become text nodes or attribute values.

// These would reverse the text around them, and make one name look like another.
const TURNS = /[\u202a-\u202e\u2066-\u2069]/g;
const visible = (child) => typeof child !== "string" ? child
  : child.replace(TURNS, (turn) => `\\u${turn.charCodeAt(0).toString(16)}`);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "click") element.addEventListener("click", value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child != null) element.append(visible(child));
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

// The parser knows SVG's namespace, which spares the page an address that looks like a link.
const SVG = new DOMParser().parseFromString("<svg></svg>", "text/html").body.firstChild.namespaceURI;

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(SVG, tag), attributes, children);

const byId = (id) => document.getElementById(id);

const largest = (numbers, least) => numbers.reduce((a, b) => Math.max(a, b), least);

const rounded = (number) => String(Number(number.toPrecision(3)));

function scaled(value, step, units) {
  if (value == null) return "n/a";
  let power = 0;
  while (power < units.length - 1 && value >= step ** (power + 1)) power++;
  return `${rounded(value / step ** power)} ${units[power]}`.trim();
}

const count = (value) => scaled(value, 1000, ["", "k", "M", "G", "T"]);
const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB"]);
const time = (seconds) => scaled(seconds && seconds * 1e9, 1000, ["ns", "µs", "ms", "s"]);
const tensor = (x) => `${x.dtype}[${x.shape.join(", ")}]`;

const definitions = (pairs) =>
  pairs.map(([term, value]) => html("div", {}, html("dt", {}, term), html("dd", {}, value)));

// Ops are coloured by what bounds them. Those not listed are elementwise.
const KINDS = {
  product: ["conv", "conv_transpose", "matmul"],
  reduction: ["reduce", "extremes", "softmax", "log_softmax", "layer_norm", "rms_norm", "max_pool", "average_pool", "cumulative"],
  elementwise: [],
  movement: [
    "reshape", "transpose", "broadcast", "slice", "pad", "concat", "gather", "scatter", "sizes",
    "winograd_input", "winograd_output",
  ],
};

const kindOfOp = (op) =>
  Object.keys(KINDS).find((kind) => KINDS[kind].includes(op.op)) ?? "elementwise";

function kindOfOps(ops) {
  const kinds = new Set(ops.map(kindOfOp));
  return Object.keys(KINDS).find((kind) => kinds.has(kind)) ?? "none";
}
