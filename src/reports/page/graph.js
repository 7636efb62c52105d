// A graph drawn as a version history is: one node to a row, with the edges as rails at the side.
// Models are deep and narrow, so this stays legible at any length, and costs linear time.

const ROW = 24, LANE = 13, WIDEST_RAILS = 84, MARGIN = 18;

// Each item comes after those that it reads, and a constant just before its first reader.
function readersLast(items) {
  const order = [], begun = new Set();
  const roots = [...items.filter((x) => !x.minor), ...items.filter((x) => x.minor)];
  const stack = roots.reverse().map((item) => [item, false]), shown = new Set(items);
  while (stack.length) {
    const [item, expanded] = stack.pop();
    if (expanded) order.push(item);
    else if (!begun.has(item) && shown.has(item)) {
      begun.add(item);
      stack.push([item, true]);
      for (const read of [...item.reads].reverse()) stack.push([read, false]);
    }
  }
  return order;
}

// An item holds a lane from its own row to that of its last reader.
function assignLanes(items, readsOf) {
  const places = new Map(items.map((item, row) => [item, { row, until: row, lane: 0 }]));
  const edges = [];
  for (const [item, place] of places) {
    for (const source of readsOf(item).map((read) => places.get(read))) {
      if (!source || source.row >= place.row) continue;
      source.until = place.row;
      edges.push([source, place]);
    }
  }
  const busyUntil = [];
  for (const place of places.values()) {
    const free = busyUntil.findIndex((row) => row <= place.row);
    place.lane = free < 0 ? busyUntil.length : free;
    busyUntil[place.lane] = place.until;
  }
  return { places, edges, lanes: busyUntil.length };
}

function drawGraph(container, items, readsOf) {
  const { places, edges, lanes } = assignLanes(items, readsOf);
  const spacing = Math.min(LANE, WIDEST_RAILS / lanes);
  const x = (place) => MARGIN + place.lane * spacing, y = (place) => (place.row + 0.5) * ROW;
  const rail = ([from, to]) =>
    `M${x(from)} ${y(from)}V${y(to) - ROW}` +
    `C${x(from)} ${y(to) - ROW / 3} ${x(to)} ${y(to) - (2 * ROW) / 3} ${x(to)} ${y(to)}`;
  const width = MARGIN + Math.max(lanes - 1, 0) * spacing + 14;
  const dots = [...places].filter(([item]) => !item.open).map(([item, place]) =>
    svg("circle", { class: item.kind, cx: x(place), cy: y(place), r: item.minor ? 3.5 : 5 }));
  const rails = svg("path", { d: edges.map(rail).join("") });
  container.style.setProperty("--rails", `${width}px`);
  container.replaceChildren(
    html("div", {}, items.map((item) => item.row)),
    svg("svg", { width, height: items.length * ROW, "aria-hidden": true }, rails, dots));
}

function reveal(row) {
  const container = row.closest(".graph");
  if (!container) return;
  const top = row.offsetTop - container.scrollTop;
  if (top < 0 || top > container.clientHeight - 2 * ROW) {
    container.scrollTop = row.offsetTop - container.clientHeight / 3;
  }
}
