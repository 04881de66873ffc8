// The data, what can be looked up in it, and the selection that every view follows.

const data = JSON.parse(document.getElementById("data").textContent);
const { steps, groups, operations, written, fused } = data;
const byId = (id) => document.getElementById(id);

/** `text`, in which words that are written from the right cannot reorder what is around them. */
const isolated = (text) => text.replace(/[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc](?:[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u200c\u200d]| (?=[\u0590-\u08ff]))*/g, "\u2068$&\u2069");

/** Enter and the space bar click on `element`, and the arrows move to the others of its kind. */
function makePressable(element) {
  element.setAttribute("tabindex", 0);
  element.addEventListener("keydown", (event) => {
    const step = { ArrowUp: -1, ArrowLeft: -1, ArrowDown: 1, ArrowRight: 1 }[event.key];
    if (!step && event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    if (!step) return element.dispatchEvent(new Event("click"));
    const alike = [...element.parentNode.children].filter((it) => it.hasAttribute("tabindex"));
    alike[alike.indexOf(element) + step]?.focus();
  });
}

/** An element. Children that are strings stay text, and those that are false or missing are left out. */
function fill(element, attributes, children) {
  if (attributes.click && element.tagName !== "BUTTON") makePressable(element);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== undefined && value !== false) element.setAttribute(name, name === "title" ? isolated(value) : value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(typeof child === "string" ? isolated(child) : child);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const replace = (element, ...children) => element.replaceChildren(fill(new DocumentFragment(), {}, children));

function scaled(value, base, units) {
  let power = 0;
  while (value >= 999.5 && power < units.length - 1) [value, power] = [value / base, power + 1];
  return `${Number(value.toPrecision(3))} ${units[power]}`.trim();
}
const asBytes = (bytes) => scaled(bytes, 1000, ["B", "kB", "MB", "GB", "TB", "PB"]);
const asCount = (count) => scaled(count, 1000, ["", "k", "M", "G", "T", "P"]);
const asTime = (microseconds) => scaled(microseconds, 1000, ["µs", "ms", "s"]);
const asShare = (part, whole) => `${(whole > 0 ? (100 * part) / whole : 0).toFixed(1)}%`;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const figures = (pairs) => pairs.filter(Boolean).map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)));

const totalTime = steps.reduce((sum, step) => sum + step.time, 0);
const endTime = steps.reduce((end, step) => Math.max(end, step.start + step.time), 0);

// A line of source knows its operations and their steps. A place in an ONNX model counts as a line.
const quoted = new Map(data.quoted.map(([file, lines]) => [file, new Map(lines)]));
const lines = new Map();
for (const operation of operations) {
  const { file, line: number } = operation.location;
  const name = number ? `${file}:${number}` : file;
  if (!lines.has(name)) {
    lines.set(name, { id: lines.size, name, file, number, text: quoted.get(file)?.get(number), steps: new Set() });
  }
  const words = operation.name === null ? operation.op : `${operation.op} ${JSON.stringify(operation.name)}`;
  Object.assign(operation, { line: lines.get(name), words, steps: [] });
}
const lineList = [...lines.values()];

for (const graph of [written, fused]) {
  graph.nodes.forEach((node, id) => Object.assign(node, { id, graph, readers: [], groups: [], body: [] }));
  graph.nodes.forEach((node) => (node.loop = graph.nodes[node.within])?.body.push(node));
  graph.nodes.forEach((node) => new Set(node.args).forEach((arg) => graph.nodes[arg].readers.push(node)));
}
for (const group of groups) {
  group.steps = [];
  group.nodes.forEach((node) => fused.nodes[node].groups.push(group));
}
const loopsAround = (step) => (step.loop ? [step.loop, ...loopsAround(step.loop)] : []);
steps.forEach((step, id) => {
  Object.assign(step, { id, pattern: groups[step.groups[0]]?.pattern ?? "copy", loop: steps[step.within], body: [] });
  step.loop?.body.push(step);
  // A loop, with its node and its line, has the steps of its body too.
  const owners = [step, ...loopsAround(step)];
  owners.flatMap((owner) => owner.groups).forEach((group) => groups[group].steps.push(step));
  for (const operation of new Set(owners.flatMap((owner) => owner.operations).map((at) => operations[at]))) {
    operation.steps.push(step);
    operation.line.steps.add(step);
  }
});
// An operation knows the inputs, variables and weights that it reads, even if a step gets them in another form.
for (const node of written.nodes) {
  const through = (arg) => (arg.class === "view" ? arg.sources : ["input", "variable", "weight"].includes(arg.class) ? [arg.label] : []);
  node.sources = node.args.flatMap((arg) => through(written.nodes[arg]) ?? []);
  (operations[node.operation].sources ??= []).push(...node.sources);
}
const timeWithBody = (step) => step.body.reduce((sum, inner) => sum + timeWithBody(inner), step.time);
lineList.forEach((line) => (line.time = [...line.steps].reduce((sum, step) => sum + step.time, 0)));

const operationOf = (node) => operations[node.operation];
const describe = (operation) => (operation.gradient ? "gradient of " : "") + operation.words;
const shortName = (step) => step.name.replace(/_[0-9a-f]{12}$/, "");
const shortPlace = (line) => (line.number ? line.name.split(/[/\\]/).pop() : line.name);
const longestFirst = (some) => [...some].sort((a, b) => b.time - a.time);

/** The steps that compute `node`, the one that writes it first. */
function stepsOf(node) {
  if (node.graph === written) return operationOf(node).steps;
  const all = node.groups.flatMap((group) => group.steps);
  return [...new Set([...all.filter((step) => step.writes.includes(node.id)), ...all])];
}

// The selection is in the address, so that the browser's history and links work: #step=3, #fused=7&step=3, #line=2.
const followers = [];
let selection = {};

function address({ step, node, line }) {
  const parts = [node && `${node.graph === fused ? "fused" : "written"}=${node.id}`, step && `step=${step.id}`];
  return "#" + [...parts, line && `line=${line.id}`].filter(Boolean).join("&");
}
const choose = (what) => (location.hash === address(what) ? follow() : (location.hash = address(what)));
const link = (what, ...children) => html("a", { href: address(what) }, children);

function follow() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const get = (list, key) => (/^\d+$/.test(asked.get(key)) ? list[asked.get(key)] : undefined);
  const [node, line] = [get(fused.nodes, "fused") ?? get(written.nodes, "written"), get(lineList, "line")];
  const step = get(steps, "step") ?? (node ? stepsOf(node)[0] : longestFirst(line?.steps ?? steps)[0]);
  // A gradient's nodes are related to those of its operation, which has the same `written`.
  const own = step?.operations.map((at) => operations[at]) ?? [];
  const related = node ? [operationOf(node)] : line ? operations.filter((it) => it.line === line) : own;
  const ids = new Set(related.map((operation) => operation.written));
  selection = { step, node, line, isRelated: (it) => ids.has(operationOf(it).written), lines: new Set(related.map((it) => it.line)) };
  followers.forEach((follower) => follower());
}
