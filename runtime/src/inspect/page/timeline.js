// The streams and the arena, over one axis of time.

function drawTimeline() {
  const [scroller, tracks] = [byId("scroller"), byId("tracks")];
  const percent = (part, whole) => `${(100 * part) / (whole || 1)}%`;
  const across = (start, end) => `left:${percent(start, endTime)};width:${percent(end - start, endTime)}`;

  const bars = steps.map((step) => {
    const title = `${step.id}: ${step.name}\n${asTime(step.time)}`;
    const attributes = { class: `step ${step.pattern}`, style: across(step.start, step.start + step.time), title };
    return html("div", { ...attributes, "data-step": step.id, "aria-label": title, click: () => choose({ step }) });
  });
  const tenants = data.tenants.map((tenant) => {
    const [users, node] = [tenant.steps.map((at) => steps[at]), fused.nodes[tenant.node]];
    const end = users.reduce((end, step) => Math.max(end, step ? step.start + step.time : endTime), 0);
    const within = `bottom:${percent(tenant.offset, data.arenaBytes)};height:${percent(tenant.bytes, data.arenaBytes)}`;
    const what = node ? `${node.tensor} of ${describe(operationOf(node))}` : "scratch";
    return html("div", {
      class: `tenant ${users[0].pattern}`,
      style: `${across(users[0].start, end)};${within}`,
      title: `${what}\n${asBytes(tenant.bytes)} at offset ${tenant.offset}, steps ${tenant.steps[0]} to ${tenant.steps.at(-1)}`,
      click: () => choose({ step: users[0], node }),
      tabindex: -1,
    });
  });

  const [axis, streams] = [html("div", { class: "track axis" }), [...Array(data.streams).keys()]];
  const track = (kind, ...children) => html("div", { class: `track ${kind}` }, children);
  const hasArena = data.arenaBytes > 0;
  const onStream = (stream) => bars.filter((_, at) => steps[at].stream === stream);
  replace(tracks, axis, streams.map((stream) => track("stream", onStream(stream))), hasArena && track("arena", tenants));
  const marks = [asBytes(data.arenaBytes), "arena", "0"].map((text) => html("span", {}, text));
  replace(byId("scale"), track("axis"), streams.map((at) => track("stream", `stream ${at}`)), hasArena && track("arena", marks));
  byId("overview").style.cssText = hasArena ? `--streams:${data.streams}` : "height:auto;min-height:0;resize:none";

  const patterns = [...new Set(steps.map((step) => step.pattern))].sort();
  replace(byId("legend"), patterns.map((pattern) => html("span", { class: `key ${pattern}` }, pattern)));
  const shown = data.stepCount > steps.length ? `the first ${steps.length} of ${data.stepCount} steps; ` : "";
  const timed = data.measured?.emulated ? "the host's times, which say nothing of a GPU's" : "each step timed by itself";
  byId("clock").textContent = shown + (data.measured ? timed : "times estimated from the roofline");

  function zoom(centre) {
    const factor = 2 ** byId("zoom").value;
    tracks.style.width = `${100 * factor}%`;
    scroller.scrollLeft = centre * tracks.clientWidth - scroller.clientWidth / 2;
    const least = (endTime || 1) / factor / 10;
    const gap = [1, 2, 5, 10].map((it) => it * 10 ** Math.floor(Math.log10(least))).find((it) => it >= least);
    const ticks = Array.from({ length: Math.ceil(endTime / gap) }, (_, at) => at * gap);
    const label = (time) => (gap >= 1000 ? `${time / 1000} ms` : `${Number(time.toPrecision(9))} µs`);
    replace(axis, ticks.map((time) => html("span", { class: "tick", style: `left:${percent(time, endTime)}` }, label(time))));
    const shortest = (30 * endTime) / tracks.clientWidth;
    bars.forEach((bar, at) => (bar.textContent = steps[at].time < shortest ? "" : shortName(steps[at])));
  }
  const middle = () => (selection.step ? (selection.step.start + selection.step.time / 2) / (endTime || 1) : 0);
  byId("zoom").addEventListener("input", () => zoom(middle()));
  zoom(0);

  followers.push(() => {
    const id = selection.step?.id;
    bars.forEach((bar, at) => bar.classList.toggle("chosen", at === id));
    // Tab stops once, and the arrows go on from there.
    bars.forEach((bar, at) => (bar.tabIndex = at === id ? 0 : -1));
    tenants.forEach((box, at) => box.classList.toggle("chosen", data.tenants[at].steps.includes(id)));
    bars[id]?.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
}
