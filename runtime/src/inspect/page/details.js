// What is selected: a node or a line, and the step with its CUDA.

const TOKENS = new RegExp(
  [
    /(?<comment>\/\/.*|\/\*[^]*?\*\/)/,
    /(?<literal>"(?:\\.|[^"\\\n])*"|\b(?:true|false|\d[\w.]*(?:(?<=e)[+-]\w+)?))/,
    /\b(?<tensor>(?:in|out)\d+)\b/,
    /(?<keyword>#\w+|\b(?:__\w+__|break|const|constexpr|continue|do|else|extern|for|if|return|static|struct|template|typedef|while)\b)/,
    /\b(?<type>[iuf](?:8|16|32|64)|bf16|auto|bool|char|double|float|index|int|unsigned|void|[A-Z]\w*[a-z]\w*)\b/,
    /\b(?<call>\w+)(?=(?:<[^<>;()]*>)?\()/,
    /\w+/,
  ]
    .map((token) => token.source)
    .join("|"),
  "g",
);

/** Some of the source of the kernel of `step`, in which each tensor links to its node. */
function highlight(source, step) {
  const parts = [];
  let done = 0;
  for (const { 0: text, index, groups: kinds } of source.matchAll(TOKENS)) {
    const kind = Object.keys(kinds).find((it) => kinds[it]);
    if (!kind) continue;
    const node = kind === "tensor" && fused.nodes[(text[0] === "i" ? step.reads : step.writes)[text.match(/\d+/)[0]]];
    const linked = node && { href: address({ node, step }), title: `${node.label}: ${node.tensor}` };
    parts.push(source.slice(done, index), linked ? html("a", linked, text) : html("span", { class: kind }, text));
    done = index + text.length;
  }
  return [parts, source.slice(done)];
}

/** The kernel of `step`, with the helpers that come before it folded away. */
function drawKernel(step) {
  const source = data.kernels[step.kernel];
  const helpers = source.slice(0, source.indexOf("__global__")).match(/^[^]*\n#endif\n+/)?.[0] ?? "";
  const folded = helpers && html("details", {}, html("summary", {}), highlight(helpers, step));
  return html("div", { class: "cuda" }, folded, highlight(source.slice(helpers.length), step));
}

/** A heading and a list, of which all but the first few items are folded away. */
function list(heading, items, draw) {
  const some = (from, to) => html("ul", {}, items.slice(from, to).map((item, at) => html("li", {}, draw(item, from + at))));
  const rest = items.length > 7 && html("details", {}, html("summary", {}, `${items.length - 6} more`), some(6));
  return items.length > 0 && [html("h3", {}, heading), some(0, rest ? 6 : 7), rest];
}

const faint = (...children) => html("span", { class: "faint" }, children);
const quote = (line) => line.text && html("code", { class: "quote", title: line.text }, line.text.trim());
const stepLink = (step, rest) => [link({ step, ...rest }, `${step.id}: ${shortName(step)}`), faint(` ${asTime(timeWithBody(step))}`)];
const nodeLink = (node) => [link({ node }, node.label), " ", html("code", { class: "faint" }, node.tensor)];
const why = (node) => node.boundary && html("span", { class: "why" }, `In memory because ${node.boundary}.`, node.advice && ` Help: ${node.advice}.`);

function cost(some) {
  const time = some.reduce((sum, step) => sum + step.time, 0);
  return `${counted(some.length, "step")}, ${asTime(time)}, ${asShare(time, totalTime)} of all`;
}

function describeNode(node) {
  const operation = operationOf(node);
  return [
    html("h2", {}, `${node.label} `, faint(node.tensor)),
    html("p", {}, `${describe(operation)} at `, link({ line: operation.line }, operation.line.name), quote(operation.line)),
    html("p", {}, why(node)),
    node.loop && html("p", {}, "In the body of ", nodeLink(node.loop)),
    node.body.length > 0 && html("p", { class: "faint" }, cost(stepsOf(node))),
    list("Body", node.body.filter((it) => it.args.length), nodeLink),
    list("Is", node.results ?? [], (result) => result),
    list("Arguments", node.args.map((arg) => node.graph.nodes[arg]), nodeLink),
    list("Read by", node.readers, nodeLink),
    list("Computed in", stepsOf(node), (step) => stepLink(step, { node })),
  ];
}

function describeLine(line) {
  const found = list("Steps", longestFirst(line.steps), (step) => stepLink(step, { line }));
  return [html("h2", {}, line.name), quote(line), html("p", { class: "faint" }, cost([...line.steps])), found];
}

function describeStep(step) {
  const byLine = Map.groupBy(operationsOf(step), (operation) => operation.line);
  const drawLine = ([line, own]) => {
    const words = [...new Set(own.map(describe))];
    const said = words.slice(0, 5).join(", ") + (words.length > 5 ? ", …" : "");
    return [link({ line, step }, html("span", { title: line.name }, shortPlace(line))), faint(` ${said}`), quote(line)];
  };
  const tensor = (prefix) => (id, at) => {
    const [node, name] = [fused.nodes[id], step.kernel !== null && html("code", {}, `${prefix}${at} `)];
    return [name, node ? [nodeLink(node), prefix === "out" && html("div", {}, why(node))] : faint("scratch")];
  };
  const waits = step.waits.map((at, place) => [place ? ", " : ", after ", link({ step: steps[at] }, `step ${at}`)]);
  const roofline = data.measured && step.time > 0 ? `${((100 * step.roofline * step.runs) / step.time).toFixed(0)}% of ` : "";
  return [
    html("h2", { class: `key ${step.pattern}` }, `${step.id}: ${step.name}`),
    html("p", { class: "faint" }, `${step.extent}, on stream ${step.stream}`, waits),
    step.loop && html("p", {}, `Runs ${counted(step.runs, "time")} in the body of `, stepLink(step.loop)),
    html("dl", {}, figures([
      [data.measured ? "time" : "estimate", asTime(timeWithBody(step))],
      ["share", asShare(timeWithBody(step), totalTime)],
      ["bytes", asBytes(step.bytes)],
      ["flops", asCount(step.flops)],
      ["roofline", roofline + step.bound],
    ])),
    list("Source", [...byLine], drawLine),
    list("Body", step.body, (inner) => stepLink(inner)),
    list("Reads", step.reads, tensor("in")),
    list("Writes", step.writes, tensor("out")),
    step.kernel !== null && [html("h3", {}, "CUDA"), drawKernel(step)],
  ];
}

/** The section of the step stays as it is, and so keeps the reader's place, until another step is selected. */
let stepSection = {};

function drawDetails() {
  const { node, line, step } = selection;
  if (step !== stepSection.step) {
    stepSection = { step, element: step && html("section", {}, describeStep(step)) };
    replace(byId("details"), stepSection.element);
  }
  [...byId("details").children].filter((it) => it !== stepSection.element).forEach((it) => it.remove());
  const others = [node && describeNode(node), line && describeLine(line)].filter(Boolean);
  byId("details").prepend(...others.map((parts) => html("section", {}, parts)));
}
