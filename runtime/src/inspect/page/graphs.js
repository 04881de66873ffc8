// The graph as it was written and as it was fused, one sheet of each at a time.

/** A smooth path that starts and ends on `points` and is drawn towards the others. */
function curve(points) {
  const bend = (point, at) => `Q${point} ${[0, 1].map((axis) => (point[axis] + points[at + 2][axis]) / 2)}`;
  return `M${points[0]}${points.slice(1, -1).map(bend).join("")}L${points.at(-1)}`;
}

function drawBox(graph, { node: id, group, stub, lines: texts, place: [x, y, width, height] }) {
  const node = graph.nodes[id];
  const isGiven = group === null && !node.args.length;
  const marks = { stub, given: isGiven, view: node.class === "view", stored: node.boundary, result: node.results };
  const classes = ["node", ...Object.keys(marks).filter((mark) => marks[mark])].join(" ");
  const step = groups[group]?.steps.length ? stepsOf(node).find((it) => it.groups.includes(group)) : undefined;
  const operation = operationOf(node);
  return svg(
    "g",
    { class: classes, "data-node": id, click: () => choose({ node, step }) },
    svg("title", {}, `${node.label}\n${node.tensor}\n${describe(operation)} at ${operation.line.name}`),
    svg("rect", { x, y, width, height, rx: 4 }),
    texts.map((text, at) => svg("text", { x: x + width / 2, y: y + 15 + 14 * at }, text)),
  );
}

function drawFrame([id, [x, y, width, height]]) {
  const { pattern, steps: own } = groups[id];
  const more = own.length > 1 ? ` and ${own.length - 1} more` : "";
  const name = own.length ? `step ${own[0].id}${more}${own[0].loop ? `, in loop ${own[0].loop.id}` : ""}` : pattern;
  return svg(
    "g",
    { class: `frame ${pattern}`, "data-group": id, click: () => own.length && choose({ step: own[0] }) },
    svg("rect", { x, y, width, height, rx: 8 }),
    svg("rect", { class: "tab", x: x + 6, y: y - 8, width: 5.8 * name.length + 8, height: 12, rx: 4 }),
    svg("text", { x: x + 10, y: y + 1.5 }, name),
  );
}

function drawSheet(graph, { boxes, frames, edges }) {
  const corners = [...boxes.map((box) => box.place), ...frames.map(([, place]) => place), ...edges.flatMap((it) => it[2])];
  const [left, top] = [0, 1].map((axis) => Math.min(...corners.map((it) => it[axis])) - 12);
  const [right, bottom] = [0, 1].map((axis) => Math.max(...corners.map((it) => it[axis] + (it[axis + 2] ?? 0))) + 12);
  const drawEdge = ([from, to, points]) => {
    const why = boxes[from].group !== boxes[to].group && graph.nodes[boxes[from].node].boundary;
    return svg("path", { class: why ? "edge stored" : "edge", d: curve(points) }, why && svg("title", {}, `through memory: ${why}`));
  };
  const drawn = [frames.map(drawFrame), edges.filter((it) => it[2].length).map(drawEdge), boxes.map((it) => drawBox(graph, it))];
  return svg("svg", { viewBox: `${left} ${top} ${right - left} ${bottom - top}` }, drawn);
}

/** Lets the mouse drag the contents of `canvas`. A drag is no click. */
function makeDraggable(canvas) {
  let moved = 0;
  canvas.addEventListener("pointerdown", () => (moved = 0));
  canvas.addEventListener("pointermove", ({ buttons, pointerType, movementX, movementY }) => {
    if (buttons !== 1 || pointerType !== "mouse") return;
    moved += Math.abs(movementX) + Math.abs(movementY);
    canvas.scrollBy(-movementX, -movementY);
  });
  canvas.addEventListener("click", (event) => moved > 4 && event.stopPropagation(), true);
}

function drawPane(graph, id, title) {
  const { sheets } = graph;
  let [shown, magnified] = [-1, 1];
  const canvas = html("div", { class: "canvas" });
  const number = html("input", { type: "number", min: 1, max: sheets.length, "aria-label": "Sheet", change: () => show(number.value - 1) });
  const button = (text, title, click) => html("button", { title, click }, text);
  const [back, next] = [button("‹", "Previous sheet", () => show(shown - 1)), button("›", "Next sheet", () => show(shown + 1))];
  const magnify = (factor) => () => ((magnified = Math.min(4, Math.max(0.2, magnified * factor))), resize(), reveal());
  makeDraggable(canvas);

  function resize() {
    const drawing = canvas.querySelector("svg");
    if (!drawing || !canvas.clientWidth) return;
    const { width, height } = drawing.viewBox.baseVal;
    const scale = magnified * Math.min(1, Math.max(0.8, (canvas.offsetWidth - 18) / width));
    drawing.style.cssText = `width:${width * scale}px;height:${height * scale}px`;
  }

  function show(wanted) {
    const at = Math.min(Math.max(Math.floor(wanted) || 0, 0), sheets.length - 1);
    if (at !== shown) replace(canvas, drawSheet(graph, sheets[at]));
    [shown, number.value, back.disabled, next.disabled] = [at, at + 1, at === 0, at === sheets.length - 1];
    resize();
    // A font's letters may be wider than the layout took them to be.
    for (const text of canvas.querySelectorAll(".node text")) {
      const room = text.parentNode.querySelector("rect").width.baseVal.value - 6;
      if (/[^ -~]/.test(text.textContent) && text.getComputedTextLength() > room) fill(text, { textLength: room, lengthAdjust: "spacingAndGlyphs" }, []);
    }
    // In the fused graph a frame already tells what a step computes.
    const relates = graph === written || selection.node || selection.line;
    for (const box of canvas.querySelectorAll(".node")) {
      const node = graph.nodes[box.dataset.node];
      box.classList.toggle("chosen", node === selection.node);
      box.classList.toggle("related", Boolean(relates) && selection.isRelated(node));
    }
    for (const frame of canvas.querySelectorAll(".frame")) {
      frame.classList.toggle("chosen", Boolean(selection.step?.groups.includes(Number(frame.dataset.group))));
    }
  }

  function reveal() {
    const wanted = [".node.chosen", ".frame.chosen", ".node.related:not(.stub)"].map((it) => canvas.querySelector(it)).find(Boolean);
    const [inner, outer] = [(wanted ?? canvas).getBoundingClientRect(), canvas.getBoundingClientRect()];
    if (inner.left < outer.left || inner.right > outer.right || inner.top < outer.top || inner.bottom > outer.bottom) {
      const down = Math.min(inner.top - outer.top - 12, (inner.top + inner.bottom - outer.top - outer.bottom) / 2);
      canvas.scrollBy((inner.left + inner.right - outer.left - outer.right) / 2, down);
    }
  }

  /** How well a sheet shows the selection. */
  function merit({ boxes }) {
    const own = boxes.filter((box) => !box.stub);
    const has = (test) => Number(own.some(test));
    const related = own.filter((box) => selection.isRelated(graph.nodes[box.node])).length;
    return 1000 * has((box) => graph.nodes[box.node] === selection.node) + 200 * has((box) => selection.step?.groups.includes(box.group)) + related;
  }

  if (sheets.length) {
    followers.push(() => {
      const merits = sheets.map(merit);
      const best = merits.reduce((most, it) => Math.max(most, it));
      show(merits[shown] === best ? shown : merits.indexOf(best));
      reveal();
    });
  } else {
    replace(canvas, html("p", { class: "note" }, "Nothing is computed."));
  }
  const pager = sheets.length > 1 && [back, number, html("span", { class: "faint" }, `of ${sheets.length}`), next];
  const count = html("span", { class: "faint count" }, counted(graph.nodes.length, "node"));
  const zoom = [button("−", "Zoom out", magnify(0.8)), button("+", "Zoom in", magnify(1.25))];
  const bar = html("div", { class: "bar" }, html("h2", {}, title), count, html("span", { class: "push" }), pager, zoom);
  return html("section", { class: "pane", id }, bar, canvas);
}

const drawGraphs = () => replace(byId("graphs"), drawPane(written, "written", "As written"), drawPane(fused, "fused", "Rewritten and fused"));
