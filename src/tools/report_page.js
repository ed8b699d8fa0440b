// Lays out a report's charts, and connects its controls. It follows report_chart.js.
"use strict";

const SPEED = /^(samples_per_second|peak_memory|slowest_rank|data_wait|rank_wait|padding)$/;
const metrics = JSON.parse(document.getElementById("metrics").textContent);
const names = Array.from(document.querySelectorAll("#legend .run"), (label) => label.textContent);
const view = { hidden: new Set(), zoom: null, steps: [0, 1], smoothing: 0, leaveOutliers: false };
const charts = metrics.map((metric) => new Chart(metric, view));
const tip = html("div", { id: "tip", hidden: "" });
const allSteps = html("button", { id: "all-steps" }, "All steps");

function stepsOfShownRuns() {
  const ends = charts
    .flatMap((chart) => chart.runs.filter((spans, run) => spans.length && !view.hidden.has(run)))
    .map((spans) => spans.at(-1).last);
  return [0, ends.reduce((a, b) => Math.max(a, b), 1)];
}

function redraw() {
  view.steps = view.zoom ?? stepsOfShownRuns();
  allSteps.disabled = !view.zoom;
  for (const chart of charts) chart.draw();
}

function describe(span) {
  if (span.count === 1) return `step ${formatStep(span.first)}`;
  const facts = [`steps ${formatStep(span.first)} to ${formatStep(span.last)}`];
  if (span.extremes.length) facts.push(`from ${formatValue(span.low)} to ${formatValue(span.high)}`);
  if (span.bad) facts.push(`${formatStep(span.bad)} not finite`);
  return facts.join(", ");
}

function showTip(found, event) {
  const rows = found.map(({ run, span }) => {
    const value = span.mean === undefined ? "not finite" : formatValue(span.mean);
    const label = html("span", { class: "run" }, swatchOf(run), names[run]);
    return html("tr", {}, ...[label, value, describe(span)].map((cell) => html("td", {}, cell)));
  });
  tip.replaceChildren(html("table", {}, ...rows));
  tip.hidden = !rows.length;
  const beside = (at, size, room) => Math.max(0, at + 16 + size < room ? at + 16 : at - 16 - size);
  const { clientWidth, clientHeight } = document.documentElement;
  tip.style.left = `${beside(event.clientX, tip.offsetWidth, clientWidth)}px`;
  tip.style.top = `${beside(event.clientY, tip.offsetHeight, clientHeight)}px`;
}

function followPointer(chart) {
  let start = null;
  const xOf = (event) => chart.x(chart.stepAt(event.clientX - chart.plot.getBoundingClientRect().left));
  const leave = () => {
    [start, tip.hidden] = [null, true];
    chart.overlay.replaceChildren();
  };
  chart.plot.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    start = xOf(event);
    chart.plot.setPointerCapture(event.pointerId);
  });
  chart.plot.addEventListener("pointermove", (event) => {
    if (start === null) return showTip(chart.point(xOf(event)), event);
    tip.hidden = true;
    chart.brush(start, xOf(event));
  });
  chart.plot.addEventListener("pointerup", (event) => {
    const [from, to] = [start ?? xOf(event), xOf(event)].sort((a, b) => a - b);
    leave();
    if (to - from < 5) return;
    view.zoom = [Math.floor(chart.stepAt(from)), Math.ceil(chart.stepAt(to))];
    redraw();
  });
  chart.plot.addEventListener("pointerleave", leave);
}

function controls() {
  const smoothing = html("input", { id: "smoothing", type: "range", max: 0.99, step: 0.01, value: 0 });
  const outliers = html("input", { id: "outliers", type: "checkbox" });
  const on = (control, event, change) =>
    control.addEventListener(event, () => {
      change();
      redraw();
    });
  on(smoothing, "input", () => (view.smoothing = smoothing.valueAsNumber));
  on(outliers, "change", () => (view.leaveOutliers = outliers.checked));
  on(allSteps, "click", () => (view.zoom = null));
  return html(
    "div",
    { id: "controls" },
    html("label", {}, "Smoothing", smoothing),
    html("label", {}, outliers, "Fit the axes without outliers"),
    allSteps,
    html("span", { class: "note" }, "Drag across a chart to zoom."),
  );
}

function layOutCharts(section) {
  if (!charts.length) return section.append(html("p", { class: "note" }, "Nothing is logged yet."));
  section.append(controls(), tip);
  const groupOf = (name) =>
    name.startsWith("validation/") ? "Validation" : SPEED.test(name) ? "Speed" : "Training";
  for (const group of ["Validation", "Training", "Speed"]) {
    const members = charts.filter((_, i) => groupOf(metrics[i].name) === group);
    if (!members.length) continue;
    const grid = html("div", { class: "charts" }, ...members.map((chart) => chart.element));
    const details = html("details", {}, html("summary", {}, group), grid);
    details.open = group !== "Speed";
    details.addEventListener("toggle", redraw);
    section.append(details);
  }
  charts.forEach(followPointer);
}

for (const label of document.querySelectorAll("[data-key]"))
  label.prepend(swatchOf(Number(label.dataset.key)));

for (const box of document.querySelectorAll("#legend input")) {
  box.addEventListener("change", () => {
    view.hidden[box.checked ? "delete" : "add"](Number(box.value));
    for (const part of document.querySelectorAll(`[data-run="${box.value}"]`)) part.hidden = !box.checked;
    redraw();
  });
}

// A small picture is enlarged as squares, so that nothing is shown that the model did not make.
addEventListener("load", () => {
  for (const picture of document.images)
    picture.classList.toggle("small", 2 * picture.naturalHeight <= picture.height);
});
addEventListener("resize", redraw);
layOutCharts(document.getElementById("curves"));
redraw();
