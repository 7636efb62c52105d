// The panel about the chosen kernel or source node.

const NOT_PARAMETERS = new Set([
  "op", "sources", "value", "operations", "dtype", "shape", "layout", "operands", "channels_last",
  "replaced", "padded_earlier",
]);

function parameter(value) {
  if (!Array.isArray(value)) return typeof value === "number" && value % 1 ? rounded(value) : value;
  return `[${value.slice(0, 8).map(parameter).join(",")}${value.length > 8 ? ",…" : ""}]`;
}

function opLine(op) {
  const words = Object.entries(op)
    .filter(([name]) => !NOT_PARAMETERS.has(name))
    .map(([name, value]) => ` ${name}=${parameter(value)}`);
  if (op.dtype) words.push(` → ${tensor(op)}`);
  if (op.replaced) words.push(" (computed by the ops below)");
  if (op.padded_earlier) words.push(" (an earlier kernel adds the padding)");
  return html("div", { class: `op ${kindOfOp(op)}` }, html("b", {}, op.op), words.join(""));
}

const chip = (item, choose) =>
  html("button", { class: item.kind, click: () => choose(item) }, item.title);

const part = (heading, children) => (children.length ? [html("h4", {}, heading), ...children] : []);

const chips = (heading, items, choose) =>
  part(heading, items.length ? [html("div", { class: "chips" }, items.map((x) => chip(x, choose)))] : []);

function kernelFacts({ data, cost }) {
  const facts = [
    ["operations", count(data.operations)], ["bytes", bytes(data.bytes)], ["layout", data.layout],
  ];
  if (!cost) return facts;
  const unit = cost.instructions == null ? "cycles" : "instructions";
  const share = cost.share == null ? "" : ` (${rounded(100 * cost.share)}%)`;
  return [
    ...facts,
    [cost.calls === 1 ? "time" : `time of ${cost.calls} calls`,
      time(cost.seconds) + (cost.seconds ? share : "")],
    [unit, count(cost[unit]) + (cost.seconds ? "" : share)],
    unit === "cycles" ? ["operations a cycle", count(cost.operations_per_cycle)]
      : ["operations an instruction", count(cost.operations_per_instruction)],
  ];
}

function kernelDetails(kernel, kernels, choose) {
  const { data } = kernel, absorbed = new Set(data.absorbed);
  const nodes = (wanted) => kernel.links.filter((node) => absorbed.has(node.title) === wanted);
  const buffer = (verb, x) =>
    html("div", { class: "op" }, `${verb} ${tensor(x)} ${x.name ?? x.kind}`);
  const buffers = data.inputs.map((x) => buffer("reads", x));
  const obstacles = data.not_fused.map((entry) =>
    html("p", {}, chip(kernels[entry.kernel], choose), ` ${entry.reason}`));
  const missing = "This build keeps no IR. Inspect its source, or compile it with profile=True.";
  return [
    html("h3", { class: kernel.kind }, kernel.title),
    html("dl", { class: "facts" }, definitions(kernelFacts(kernel))),
    chips("Source nodes", nodes(false), choose),
    chips("Absorbed with no code of their own", nodes(true), choose),
    part("Ops", data.ops.map(opLine)),
    part("Expected to be slow", data.slow.map((cause) => html("p", {}, cause))),
    part("Not fused with", obstacles),
    part("Buffers", data.output ? [...buffers, buffer("writes", data.output)] : buffers),
    part("IR", [data.ir == null ? html("p", {}, missing) : html("pre", { id: "ir" }, data.ir)]),
    part("Schedule", data.schedule.map((step) => html("div", { class: "op" }, step))),
  ].flat();
}

function quantizationOf(name, report) {
  const about = (entries) => (entries ?? []).filter((entry) => entry.name === name);
  return [
    ...about(report?.layers).map((x) =>
      `Signal to noise: ${x.snr_alone} dB alone, ${x.snr_accumulated} dB with the layers before.`),
    ...about(report?.tensors).map((x) =>
      `Range ${parameter([x.low, x.high])}, scale ${parameter(x.scale)}, zero point ${x.zero_point}.`),
    ...about(report?.float_layers).map((x) => `Left in float: ${x.reason}.`),
  ].map((text) => html("p", {}, text));
}

function nodeDetails(node, quantization, choose) {
  const { op, fate, reason, name } = node.data;
  const ops = node.links.flatMap(({ data }) => data.ops.filter((x) => x.sources.includes(name)));
  return [
    html("h3", { class: node.kind }, name),
    html("dl", { class: "facts" }, definitions([["op", op], ["fate", fate]])),
    html("p", {}, `${reason[0].toUpperCase()}${reason.slice(1)}.`),
    chips(fate === "computed" ? "Kernels" : "Belongs to", node.links, choose),
    part("Ops", ops.map(opLine)),
    part("Quantization", quantizationOf(name, quantization)),
    chips("Reads", node.reads, choose),
  ].flat();
}
