// The steps, the boundaries, the rules and the source, each of which the filter narrows.

const ROWS_AT_ONCE = 200;
const matches = (text) => text.toLowerCase().includes(byId("filter").value.trim().toLowerCase());

/**
 * A table in the panel `id` that sorts by any column. A column has a `name`, a `value` to sort by, and perhaps its own
 * way to `show` a row. `target` gives what a click on a row selects, and `text` what the filter looks in.
 */
function drawTable(id, rows, columns, { sortBy, target, isChosen, text, empty }) {
  let [sorted, limit, kept, drawn] = [columns[sortBy], ROWS_AT_ONCE, [], []];
  const kind = (column) => rows.length > 0 && typeof column.value(rows[0]) === "number" && "number";
  const mark = () => drawn.forEach(([row, element]) => element.classList.toggle("chosen", Boolean(isChosen?.(row))));

  function draw() {
    const sign = kind(sorted) && !sorted.ascending ? -1 : 1;
    const order = (a, b) => (kind(sorted) ? sign * (a - b) : a.localeCompare(b));
    kept = rows.filter((row) => matches(text(row))).sort((a, b) => order(sorted.value(a), sorted.value(b)));
    const cell = (row) => (column) => html("td", { class: kind(column) }, (column.show ?? column.value)(row));
    const clickable = (row) => (target ? { "data-row": row.id, click: () => choose(target(row)) } : {});
    drawn = kept.slice(0, limit).map((row) => [row, html("tr", clickable(row), columns.map(cell(row)))]);
    const head = (column) => {
      const direction = column === sorted && (sign < 0 ? "descending" : "ascending");
      return html("th", { class: kind(column), "aria-sort": direction, click: () => sort(column) }, column.name);
    };
    const table = html("table", {}, html("thead", {}, html("tr", {}, columns.map(head))), html("tbody", {}, drawn.map(([, it]) => it)));
    const more = html("button", { class: "more", click: () => ((limit *= 4), draw()) }, `${kept.length - limit} more`);
    replace(byId(id), kept.length ? table : html("p", { class: "note" }, rows.length ? "Nothing matches." : empty), kept.length > limit && more);
    mark();
  }

  function sort(column) {
    sorted = column;
    draw();
    byId(id).querySelector("[aria-sort]").focus();
  }

  function reveal() {
    const at = kept.findIndex((row) => isChosen?.(row));
    if (at >= limit) {
      limit = at + ROWS_AT_ONCE;
      draw();
    }
    mark();
    drawn[at]?.[1].scrollIntoView({ block: "nearest" });
  }
  byId("filter").addEventListener("input", draw);
  followers.push(reveal);
  draw();
}

const operationsOf = (step) => step.operations.map((at) => operations[at]);

function drawSteps() {
  const places = (step) => {
    const all = [...new Set(operationsOf(step).map((it) => (it.gradient ? "∇" : "") + shortPlace(it.line)))];
    return all.slice(0, 2).join(", ") + (all.length > 2 ? ` and ${all.length - 2} more` : "");
  };
  const words = (step) => [
    step.name,
    step.extent,
    ...operationsOf(step).flatMap((it) => [`${describe(it)} ${it.line.name}`, ...(it.sources ?? [])]),
    ...[...step.reads, ...step.writes].flatMap((id) => [fused.nodes[id]?.label, ...(fused.nodes[id]?.results ?? [])]),
  ];
  const reached = (step) => (step.time > 0 ? (step.roofline * step.runs) / step.time : 0);
  const columns = [
    { name: "Step", value: (step) => step.id, ascending: true },
    { name: "Kernel", value: shortName, show: (step) => html("span", { class: `key ${step.pattern}` }, shortName(step)) },
    { name: data.measured ? "Time" : "Estimate", value: (step) => step.time, show: (step) => asTime(step.time) },
    { name: "Share", value: (step) => step.time, show: (step) => asShare(step.time, totalTime) },
    { name: "Bytes", value: (step) => step.bytes, show: (step) => asBytes(step.bytes) },
    { name: "Flops", value: (step) => step.flops, show: (step) => asCount(step.flops) },
    data.measured && { name: "Roofline", value: reached, show: (step) => `${(100 * reached(step)).toFixed(0)}%` },
    { name: "Lines (∇ for a gradient)", value: places },
  ];
  drawTable("steps", steps, columns.filter(Boolean), {
    sortBy: 2,
    target: (step) => ({ step }),
    isChosen: (step) => step === selection.step,
    text: (step) => (step.text ??= words(step).join("\n")),
    empty: "A run has nothing to do.",
  });
}

function drawBoundaries() {
  const columns = [
    { name: "Step", value: (node) => stepsOf(node)[0]?.id ?? Infinity, show: (node) => stepsOf(node)[0]?.id, ascending: true },
    { name: "Tensor", value: (node) => node.tensor, show: (node) => html("code", {}, node.tensor) },
    { name: "Of", value: (node) => `${describe(operationOf(node))}, ${shortPlace(operationOf(node).line)}` },
    { name: "Why it passes through memory", value: (node) => node.boundary },
  ];
  drawTable("boundaries", fused.nodes.filter((node) => node.boundary), columns, {
    sortBy: 0,
    target: (node) => ({ node }),
    isChosen: (node) => node === selection.node,
    text: (node) => columns.slice(1).map((column) => column.value(node)).join("\n"),
    empty: "No value passes through memory from one fusion to another.",
  });
}

function drawRules() {
  const saved = (rule) => rule.saved_microseconds;
  const columns = [
    { name: "Rule", value: (rule) => rule.rule },
    { name: "Places", value: (rule) => rule.count },
    { name: "Estimated saving", value: saved, show: (rule) => (saved(rule) > 0 ? asTime(saved(rule)) : "–") },
  ];
  drawTable("rules", data.rules, columns, { sortBy: 2, text: (rule) => rule.rule, empty: "No rule changed this graph." });
}

function drawSource() {
  const longest = lineList.reduce((most, line) => Math.max(most, line.time), 0);
  const files = new Map([...quoted].map(([file, texts]) => [file, new Map([...texts].map(([number, text]) => [number, { number, text }]))]));
  for (const line of lineList) {
    const file = line.number ? line.file : "The model's nodes";
    if (!files.has(file)) files.set(file, new Map());
    files.get(file).set(line.number || line.name, line);
  }
  const drawLine = (line, at, all) => {
    const { id, number, time, text } = line;
    const classes = number > all[at - 1]?.number + 1 ? "line after-gap" : "line";
    const clickable = id === undefined ? {} : { "data-line": id, click: () => choose({ line }) };
    const cost = html("span", { style: `--share:${asShare(time ?? 0, longest)}` }, time > 0 && asTime(time));
    return html("div", { class: classes, ...clickable }, cost, html("span", {}, number > 0 && number), html("span", {}, text ?? line.name));
  };
  const mark = () => {
    for (const row of byId("source").querySelectorAll("[data-line]")) {
      row.classList.toggle("chosen", Boolean(selection.lines?.has(lineList[row.dataset.line])));
    }
  };
  const draw = () => {
    const drawFile = ([file, numbered]) => {
      const kept = [...numbered.values()].filter((line) => matches(`${line.name ?? file}\n${line.text ?? ""}`));
      return kept.length > 0 && [html("h3", {}, file), kept.sort((a, b) => a.number - b.number).map(drawLine)];
    };
    const note = html("p", { class: "note" }, "Beside each line is the time of the steps that it has a part in, its gradient's included.");
    replace(byId("source"), note, [...files].map(drawFile));
    mark();
  };
  byId("filter").addEventListener("input", draw);
  followers.push(mark, () => byId("source").querySelector(".chosen")?.scrollIntoView({ block: "nearest" }));
  draw();
}
