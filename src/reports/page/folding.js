// Folding rows into groups. A group is an item too, with `parts`, all its `members`, and `open`.

const FEWEST_MEMBERS = 3, MOST_UNFOLDED = 40;

// "/layer1/conv/Conv" lies in "/", "layer1/" and "conv/". Dots divide a name likewise.
const pathOf = (name) => name.match(/[^/.]*[/.]/g) ?? [];

function group(title, members, parts, open) {
  const made = { title, members, parts, open, kind: "none" };
  for (const part of parts) part.parent = made;
  return made;
}

// Neighbours whose paths agree at `depth` become a group. An item with no path joins the next.
function foldByPrefix(items) {
  const paths = new Map(), open = items.length <= MOST_UNFOLDED;
  items.reduceRight((next, item) => paths.set(item, item.path ?? next).get(item), []);
  const agree = (run, depth) =>
    run.every((x) => paths.get(x)[depth] && paths.get(x)[depth] === paths.get(run[0])[depth]);
  function fold(list, depth) {
    const runs = [];
    for (const item of list) {
      if (runs.length && agree([runs.at(-1)[0], item], depth)) runs.at(-1).push(item);
      else runs.push([item]);
    }
    return runs.flatMap((run) => {
      if (run.length < FEWEST_MEMBERS) return run;
      let end = depth;
      while (agree(run, end)) end++;
      const title = paths.get(run[0]).slice(0, end).join("").slice(0, -1), parts = fold(run, end);
      return title && run.length < items.length ? [group(title, run, parts, open)] : parts;
    });
  }
  return fold(items, 0);
}

// The rows that show. A closed group takes over its members' edges.
function unfolded(tree, depth = 0) {
  return tree.flatMap((item) => {
    const stands = item.members && !item.open ? item.members : [item];
    for (const member of stands) member.shownAs = item;
    [item.depth, item.sources] = [depth, stands.flatMap((member) => member.reads ?? [])];
    return item.open ? [item, ...unfolded(item.parts, depth + 1)] : [item];
  });
}

// One of the two lists. `arrange` gives its tree, and `cellsOf` the cells of a group's row.
function panel(id, arrange, cellsOf) {
  let tree = [], edges = true;
  function draw() {
    const rows = unfolded(tree);
    for (const item of rows.filter((x) => x.members)) {
      const click = () => { item.open = !item.open; draw(); };
      const looks = { class: "group none", "aria-expanded": item.open, title: item.title, click };
      item.row = html("div", looks, cellsOf(item));
    }
    for (const item of rows) item.row.style.setProperty("--depth", item.depth);
    drawGraph(byId(id), rows, (item) => (edges ? item.sources.map((x) => x.shownAs) : []));
  }
  const self = {
    items: [],
    rearrange() {
      for (const item of self.items) item.parent = item.shownAs = undefined;
      ({ tree, edges } = arrange());
      self.items = tree.flatMap((item) => item.members ?? [item]);
      draw();
    },
    unfold(item) {
      if (!item.parent || item.shownAs === item) return;
      for (let above = item.parent; above; above = above.parent) above.open = true;
      draw();
    },
  };
  return self;
}
