// The header and the tabs, and the first drawing of every view.

const fileOf = (line) => (line.number ? line.file : line.file.replace(/, .*/s, "")).split(/[/\\]/).pop();
const subject = [[...new Set(lineList.map(fileOf))].slice(0, 3).join(" + "), data.measured?.device ?? `plan for sm_${data.arch}`, ...data.sizes.map(([name, size]) => `${name} = ${size}`)];
replace(byId("subject"), subject.join(", "));
document.title = `symfuse: ${subject.join(", ")}`;
replace(byId("totals"), figures([
  data.measured && ["a run", asTime(data.measured.microseconds)],
  ["launches", data.launches],
  ["kernels", data.kernels.length],
  ["streams", data.streams],
  ["arena", asBytes(data.arenaBytes)],
  data.foldedBytes > 0 && ["folded weights", asBytes(data.foldedBytes)],
  ["flops", asCount(data.flops)],
]));

const tabs = [...document.querySelectorAll("[data-tab]")];
function openTab(name) {
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab.dataset.tab === name);
    byId(tab.dataset.tab).hidden = tab.dataset.tab !== name;
  }
  // A hidden graph has no size to scroll by.
  follow();
}
tabs.forEach((tab) => tab.addEventListener("click", () => openTab(tab.dataset.tab)));
byId("filter").addEventListener("input", () => byId("graphs").hidden || openTab("steps"));
addEventListener("hashchange", follow);

const divider = byId("divider");
function widenDetails(pixels) {
  const width = Math.min(Math.max(byId("details").offsetWidth + pixels, 240), innerWidth - 240);
  document.body.style.setProperty("--details", `${width}px`);
}
divider.addEventListener("pointerdown", ({ pointerId }) => divider.setPointerCapture(pointerId));
divider.addEventListener("pointermove", ({ pointerId, clientX }) => {
  if (divider.hasPointerCapture(pointerId)) widenDetails(byId("details").offsetLeft - 5 - clientX);
});
divider.addEventListener("keydown", ({ key }) => widenDetails({ ArrowLeft: 80, ArrowRight: -80 }[key] ?? 0));

[drawTimeline, drawGraphs, drawSteps, drawBoundaries, drawRules, drawSource].forEach((draw) => draw());
followers.push(drawDetails);
openTab("graphs");
