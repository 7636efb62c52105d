// Joins the report's kernels and source nodes into items that know each other, and wires them up.

const { title, model, profile, roofs, sizes } = JSON.parse(byId("report").textContent);

const measured = profile?.kernels.some((cost) => cost.share != null);
const amounts = model.kernels.map((data, n) =>
  (measured ? profile.kernels[n].share : data.operations) ?? 0);
const most = largest(amounts, Number.MIN_VALUE);

const kernels = model.kernels.map((data, n) => ({
  data, title: `#${n} ${data.name}`, kind: kindOfOps(data.ops), cost: profile?.kernels[n],
  weight: amounts[n] / most, marks: [], words: data.ops.map((op) => op.op).join(" "),
  amount: amounts[n], path: data.node == null ? undefined : pathOf(data.node),
}));
const ran = kernels.filter((kernel) => kernel.cost?.calls !== 0);

const opsByNode = new Map(model.nodes.map((data) => [data.name, []]));
for (const op of model.kernels.flatMap((data) => data.ops)) {
  for (const name of op.sources) opsByNode.get(name).push(op);
}

const nodesByName = new Map(model.nodes.map((data) => [data.name, {
  data, title: data.name, kind: kindOfOps(opsByNode.get(data.name)), marks: [], words: data.op,
  minor: data.fate === "constant" || data.fate === "dead",
  links: data.kernels.map((n) => kernels[n]),
}]));
const nodes = [...nodesByName.values()];
const named = (names) => names.map((name) => nodesByName.get(name)).filter(Boolean);

function row(item, ...cells) {
  const attributes = { class: `row ${item.kind}`, role: "option", title: item.title };
  return html("div", { ...attributes, click: () => choose(item) }, ...cells);
}

for (const node of nodes) {
  const { op, name, fate, kernels: homes, reads } = node.data;
  const end = fate === "computed" ? `#${homes[0]}${homes.length > 1 ? `–${homes.at(-1)}` : ""}` : fate;
  node.reads = named(reads);
  node.path = node.minor ? undefined : pathOf(name);
  node.row = row(node, html("b", {}, op), html("span", { class: "aside tail" }, html("bdi", {}, name)),
    html("span", { class: "end" }, end));
}

for (const kernel of kernels) {
  const { after, sources } = kernel.data;
  // A fallback that did not run stands for the kernel before it, which wrote the same buffer.
  kernel.reads = after.map((n) => ran.findLast((x) => x.data.index <= n)).filter(Boolean);
  kernel.links = named(sources);
  kernel.row = row(kernel);
}

const sum = (items, of) => items.reduce((total, item) => total + (of(item) ?? 0), 0);
const total = (members, key) => sum(members, (x) => (x.cost ?? x.data)[key]);

let fullBar; // The amount of the largest row that lies in no group.

function costCells(members) {
  const bar = html("i"), sort = byId("sort").value;
  bar.style.width = `${(100 * sum(members, (x) => x.amount)) / fullBar}%`;
  const text = sort === "bytes" ? bytes(total(members, "bytes"))
    : sort === "operations" || !measured ? count(total(members, "operations"))
    : profile.kernel_seconds ? time(total(members, "seconds"))
    : count(total(members, "instructions") || total(members, "cycles"));
  return [html("span", { class: "end cost" }, text), html("span", { class: "meter" }, bar)];
}

const tally = ({ title, members: { length } }, noun) => [
  html("b", { class: "tail" }, html("bdi", {}, title)),
  html("span", { class: "shape" }, `${length} ${noun}${length > 1 ? "s" : ""}`),
];

function kernelTree() {
  const sort = byId("sort").value, top = byId("top").valueAsNumber;
  const size = (members) => sort === "operations" || sort === "bytes"
    ? total(members, sort) : sum(members, (x) => x.amount);
  const ranked = (items) => [...items].sort((a, b) => size(b.members ?? [b]) - size(a.members ?? [a]));
  const first = (items) => (top > 0 ? items.slice(0, top) : items);
  if (sort === "order") return { tree: foldByPrefix(first(ran)), edges: true };
  if (sort !== "op") return { tree: first(ranked(ran)) };
  const totals = [...new Set(ran.map((x) => x.data.op))].map((op) => {
    const members = ranked(ran.filter((x) => x.data.op === op));
    return group(op, members, members, false);
  });
  return { tree: first(ranked(totals)) };
}

function arrangeKernels() {
  const arranged = kernelTree();
  fullBar = largest(arranged.tree.map((x) => sum(x.members ?? [x], (y) => y.amount)), Number.MIN_VALUE);
  for (const kernel of ran) {
    const { index, name, output } = kernel.data;
    kernel.row.replaceChildren(html("span", { class: "end number" }, String(index)),
      html("b", {}, name), html("span", { class: "shape" }, output?.shape.join("×")),
      ...costCells([kernel]));
  }
  return arranged;
}

const before = panel("before", () => {
  const shown = byId("hide").checked ? nodes.filter((node) => !node.minor) : nodes;
  return { tree: foldByPrefix(readersLast(shown)), edges: true };
}, (item) => tally(item, "node"));

const after = panel("after", arrangeKernels, (item) =>
  [...tally(item, "kernel"), ...costCells(item.members)]);

let chosen, lit = [], found = [];

function choose(item) {
  chosen = item;
  for (const element of lit) {
    element.classList.remove("chosen", "related");
    element.removeAttribute("aria-selected");
  }
  item.row.classList.add("chosen");
  item.row.setAttribute("aria-selected", true);
  lit = [item, ...item.links].flatMap((other) => [other.row, ...other.marks]);
  for (const element of lit) element.classList.add("related");
  for (const shown of [item, ...item.links.slice(0, 1)]) {
    ("cost" in shown ? after : before).unfold(shown);
    reveal(shown.row);
  }
  const parts = "cost" in item
    ? kernelDetails(item, kernels, choose)
    : nodeDetails(item, model.quantization, choose);
  byId("details").replaceChildren(...parts);
  byId("details").scrollTop = 0;
}

function drawCharts() {
  for (const kernel of kernels) kernel.marks = [];
  drawRoofline(kernels, roofs, choose);
  drawMemory(kernels, model, choose);
}

function search() {
  const text = byId("search").value.trim().toLowerCase();
  for (const item of found) item.row.classList.remove("found");
  found = [...before.items, ...after.items].filter((item) =>
    text && `${item.title} ${item.words}`.toLowerCase().includes(text));
  for (const item of found) item.row.classList.add("found");
  byId("matches").textContent = text && `${found.length} found; Enter goes to the next`;
  if (found.length) choose(found[0]);
}

function stepThrough(items, by) {
  const next = items[(items.indexOf(chosen) + by + items.length) % items.length];
  if (next) choose(next);
}

function totals() {
  const pairs = [
    ["source nodes", String(nodes.length)], ["kernels", String(kernels.length)],
    ["operations", count((profile ?? model).operations)], ["weights", bytes(model.weight_bytes)],
    ["peak activations", bytes(model.peak_activation_bytes)],
    ...Object.entries(sizes).map(([name, size]) => [`shown at ${name}`, String(size)]),
  ];
  if (!profile) return pairs;
  const unit = profile.instructions == null ? "cycles" : "instructions";
  const counter = profile.counter ? `${unit} (${profile.counter})` : unit;
  return [...pairs, ["whole run", time(profile.seconds)], [counter, count(profile[unit])]];
}

document.title = `${title} · nnopt`;
byId("title").textContent = title;
byId("totals").append(...definitions(totals()));
byId("legend").append(...Object.keys(KINDS).map((kind) => html("span", { class: kind }, kind)),
  html("span", { class: "none" }, "no code"));
byId("hide").addEventListener("change", before.rearrange);
for (const id of ["sort", "top"]) byId(id).addEventListener("input", after.rearrange);
byId("search").addEventListener("input", search);
byId("search").addEventListener("keydown", (event) => {
  if (event.key === "Enter") stepThrough(found, event.shiftKey ? -1 : 1);
});
for (const [id, list] of Object.entries({ before, after })) {
  byId(id).addEventListener("keydown", (event) => {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!by) return;
    event.preventDefault();
    stepThrough(list.items, by);
  });
}
addEventListener("resize", drawCharts);

if (measured) [byId("sort").value, byId("top").value] = [profile.sort, profile.top];
else byId("sort").querySelector("[value=time]").remove();
before.rearrange();
after.rearrange();
drawCharts();
const first = kernels.find((kernel) => kernel.weight === 1) ?? kernels[0] ?? nodes[0];
if (first) choose(first);
