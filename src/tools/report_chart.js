// Draws one metric of all runs. Users' text reaches the page only as text nodes.
"use strict";

const COLOURS = 7;
const DASHES = ["", "7 3", "2 3", "9 3 2 3"];
const MARGIN = { left: 54, right: 14, top: 14, bottom: 24 };

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function inColourOf(run, ...children) {
  const group = svg("g", { "data-line": run }, ...children);
  group.style.color = `var(--run-${run % COLOURS})`;
  return group;
}

function lineOf(run, d) {
  const dashes = DASHES[Math.floor(run / COLOURS) % DASHES.length];
  return svg("path", { class: "line", d, "stroke-dasharray": dashes || "none" });
}

const swatchOf = (run) => svg("svg", {}, inColourOf(run, lineOf(run, "M0 5H24")));

// Reads what span_json in report_curves.cpp writes.
function spanOf(numbers) {
  const [step, value] = numbers;
  const alone = value === null ? [step, step, 1, 1] : [step, step, 1, 0, value, step, value, step, value];
  const [first, last, count, bad, mean, lowStep, low, highStep, high] =
    numbers.length === 2 ? alone : numbers;
  const extremes = mean === undefined ? [] : [[lowStep, low], [highStep, high]];
  extremes.sort((a, b) => a[0] - b[0]);
  return { first, last, step: (first + last) / 2, count, bad, mean, low, high, extremes };
}

// The ticks of an axis all take the notation that suits `size`, their largest.
function formatValue(value, digits = 6, size = Math.abs(value)) {
  const rounded = Number(value.toPrecision(digits));
  const plain = value === 0 || (size >= 1e-3 && size < 1e6);
  return (plain ? String(rounded) : rounded.toExponential().replace("e+", "e")).replace("-", "−");
}

function formatTick(value, largest) {
  const units = [[1e9, "G"], [1e6, "M"], [1e3, "k"]];
  const unit = largest >= 1e4 && largest < 1e12 && units.find(([size]) => largest >= size);
  return unit && value ? formatValue(value / unit[0], 7) + unit[1] : formatValue(value, 7, largest);
}

const formatStep = (step) => step.toLocaleString("en-US");

function linearTicks(low, high, wanted, leastGap = 0) {
  const rough = Math.max(high / wanted - low / wanted, leastGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  const ticks = Array.from({ length: wanted + 1 }, (_, i) => (first + i) * gap);
  return ticks.filter((tick) => tick <= high);
}

function logTicks(low, high) {
  const [from, to] = [Math.log10(low), Math.log10(high)];
  if (to - from < 1) return linearTicks(low, high, 5);
  if (to - from > 2.5) return linearTicks(from, to, 7, 1).map((power) => 10 ** power);
  const ticks = [0, 1, 2, 3].flatMap((i) => [1, 2, 5].map((n) => n * 10 ** (Math.floor(from) + i)));
  return ticks.filter((tick) => tick >= low && tick <= high);
}

// An exponential moving average with no pull towards zero at the start. A gap stays a gap.
function smoothed(spans, weight) {
  let [sum, total] = [0, 0];
  return spans.map((span) => {
    if (span.mean === undefined) return undefined;
    [sum, total] = [sum * weight + span.mean * (1 - weight), total * weight + (1 - weight)];
    return sum / total;
  });
}

// Returns the interval of the values' axis, on its own scale.
function rangeOf(values, leaveOutliers) {
  values.sort((a, b) => a - b);
  let [low, high] = [values[0], values.at(-1)];
  if (leaveOutliers) {
    const few = Math.floor(values.length / 20);
    const [usualLow, usualHigh] = [values[few], values.at(-1 - few)];
    const slack = (usualHigh - usualLow) / 2;
    [low, high] = [Math.max(low, usualLow - slack), Math.min(high, usualHigh + slack)];
  }
  const flat = high - low <= Math.abs(high) * 1e-6;
  const pad = flat ? Math.abs(high) / 10 || 1 : high / 25 - low / 25;
  return [low - pad, high + pad];
}

class Chart {
  // All charts share `view`: the hidden runs, the steps in sight, the smoothing and the outliers.
  constructor(metric, view) {
    this.view = view;
    this.runs = metric.runs.map((spans) => spans.map(spanOf));
    this.log = false;
    this.plot = svg("svg", { role: "img", "aria-label": metric.name });
    this.note = html("p", { class: "note" });
    const button = html("button", { "aria-pressed": false, title: "Logarithmic scale" }, "log");
    button.addEventListener("click", () => {
      button.setAttribute("aria-pressed", (this.log = !this.log));
      this.draw();
    });
    const caption = html("figcaption", {}, html("b", {}, metric.name), button);
    this.element = html("figure", { class: "chart" }, caption, this.plot, this.note);
  }

  // Lists each shown run with its spans in sight, and one more at each side for the line to go to.
  shown() {
    const [from, to] = this.view.steps;
    return this.runs.flatMap((all, run) => {
      if (this.view.hidden.has(run)) return [];
      const line = smoothed(all, this.view.smoothing);
      const spans = all
        .map((span, i) => ({ ...span, line: line[i], inSight: span.last >= from && span.first <= to }))
        .filter((span, i) => (all[i + 1] ?? span).last >= from && (all[i - 1] ?? span).first <= to);
      return spans.length ? [{ run, spans }] : [];
    });
  }

  scale(value) {
    return this.log ? Math.log10(value) : value;
  }

  x(step) {
    const [from, to] = this.view.steps;
    return MARGIN.left + ((step - from) / (to - from)) * (this.right - MARGIN.left);
  }

  stepAt(x) {
    const [from, to] = this.view.steps;
    const fraction = Math.min(Math.max((x - MARGIN.left) / (this.right - MARGIN.left), 0), 1);
    return from + fraction * (to - from);
  }

  // Gives NaN for a value that has no place on the axis. Far ones are brought near, for the clip.
  y(value) {
    const [low, high] = this.range;
    const fraction = (this.scale(value) / 2 - low / 2) / (high / 2 - low / 2);
    if (this.log && !(value > 0)) return NaN;
    return this.bottom - Math.min(Math.max(fraction, -50), 50) * (this.bottom - MARGIN.top);
  }

  draw() {
    const { width, height } = this.plot.getBoundingClientRect();
    if (!width) return;
    [this.right, this.bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    this.curves = this.shown();
    const near = this.curves.flatMap((curve) => curve.spans);
    const inSight = near.filter((span) => span.inSight);
    const values = (inSight.length ? inSight : near)
      .flatMap((span) => [span.low, span.high])
      .map((value) => this.scale(value))
      .filter(Number.isFinite);
    this.range = values.length ? rangeOf(values, this.view.leaveOutliers) : [0, 1];
    this.remarks = new Set();
    const box = { x: MARGIN.left - 4, y: MARGIN.top, width: this.right - MARGIN.left + 8 };
    box.height = this.bottom - MARGIN.top;
    // An inner svg clips what it holds.
    const clipped = svg("svg", { ...box, viewBox: `${box.x} ${box.y} ${box.width} ${box.height}` });
    clipped.append(...this.curves.map((curve) => this.drawCurve(curve)));
    this.overlay = svg("g");
    const marks = this.curves.map((curve) => this.drawMarks(curve));
    this.plot.replaceChildren(this.drawAxes(values.length > 0), clipped, ...marks, this.overlay);
    const most = Math.max(0, ...inSight.map((span) => span.count));
    if (most > 1) this.remarks.add(`means and extremes of up to ${formatStep(most)} values`);
    this.note.textContent = [...this.remarks].join(" · ");
  }

  drawAxes(hasValues) {
    const axes = svg("g");
    const [low, high] = this.range.map((end) => (this.log ? 10 ** end : end));
    const ticks = !hasValues ? [] : this.log ? logTicks(low, high) : linearTicks(low, high, 8);
    for (const tick of ticks) {
      const y = Math.round(this.y(tick)) + 0.5;
      const label = formatTick(tick, this.log ? tick : Math.max(-low, high));
      axes.append(
        svg("path", { class: "grid", d: `M${MARGIN.left} ${y}H${this.right}` }),
        svg("text", { class: "value", x: MARGIN.left - 7, y: y + 4, "text-anchor": "end" }, label),
      );
    }
    const [from, to] = this.view.steps;
    for (const tick of linearTicks(from, to, Math.max(3, Math.floor(this.right / 65)), 1)) {
      const x = Math.round(this.x(tick)) + 0.5;
      const place = { class: "step", x, y: this.bottom + 16, "text-anchor": "middle" };
      axes.append(
        svg("path", { class: "grid", d: `M${x} ${MARGIN.top}V${this.bottom}` }),
        svg("text", place, formatTick(tick, to)),
      );
    }
    axes.append(svg("text", { x: 0, y: this.bottom + 16 }, "step"));
    return axes;
  }

  // A point with no place on the axis breaks the line.
  path(points) {
    let isDown = false;
    const moves = points.map(([step, value]) => {
      const [y, wasDown] = [this.y(value), isDown];
      isDown = !Number.isNaN(y);
      return isDown ? `${wasDown ? "L" : "M"}${this.x(step).toFixed(1)} ${y.toFixed(1)}` : "";
    });
    return moves.join("");
  }

  drawCurve({ run, spans }) {
    const group = inColourOf(run);
    if (this.view.smoothing > 0 || spans.some((span) => span.count > 1)) {
      const extremes = spans.flatMap((span) => (span.extremes.length ? span.extremes : [[]]));
      group.append(svg("path", { class: "raw", d: this.path(extremes) }));
    }
    const line = lineOf(run, this.path(spans.map((span) => [span.step, span.line])));
    // A noisy line must not paint over those of the other runs.
    line.classList.toggle("dense", spans.length > 150 && !this.view.smoothing);
    group.append(line);
    const ys = spans.map((span) => this.y(span.line));
    spans.forEach((span, i) => {
      const isAlone = !Number.isFinite(ys[i - 1]) && !Number.isFinite(ys[i + 1]);
      if (Number.isFinite(ys[i]) && (isAlone || spans.length <= 25))
        group.append(svg("circle", { class: "dot", cx: this.x(span.step), cy: ys[i], r: 2.5 }));
    });
    return group;
  }

  // Marks at the edges what the axis cannot show.
  drawMarks({ run, spans }) {
    const [top, bottom] = [MARGIN.top, this.bottom];
    const marks = [];
    const mark = (remark, shape) => {
      this.remarks.add(remark);
      marks.push(shape);
    };
    for (const span of spans.filter((each) => each.inSight)) {
      const x = Math.min(Math.max(this.x(span.step), MARGIN.left), this.right);
      if (span.bad) mark("× not finite", `M${x - 4} ${top - 11}l8 8m0 -8l-8 8`);
      if (this.y(span.high) < top) mark("∧ above the axis", `M${x - 4} ${top - 2}l4 -6l4 6`);
      const down = `M${x - 4} ${bottom - 6}l4 6l4 -6`;
      if (this.y(span.low) > bottom) mark("∨ below the axis", down);
      if (this.log && span.low <= 0) mark("∨ zero or negative", down);
    }
    return inColourOf(run, svg("path", { class: "mark", d: marks.join("") }));
  }

  // Marks each run's span nearest to `x`, and returns them. A run that is far from there has none.
  point(x) {
    const distance = (span) => Math.abs(this.x(span.step) - x);
    const nearest = this.curves.flatMap(({ run, spans }) => {
      const inSight = spans.filter((span) => span.inSight);
      if (!inSight.length) return [];
      // Several spans may lie on one pixel, and the one that stands out is what is pointed at.
      const closest = inSight.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      const rivals = inSight.filter((span) => span.count > 1 && distance(span) < 2);
      const oddity = (span) => (span.bad ? Infinity : span.high - span.low);
      const span = rivals.reduce((a, b) => (oddity(b) > oddity(a) ? b : a), closest);
      const covers = this.x(spans[0].first) <= x && x <= this.x(spans.at(-1).last);
      return [{ run, span, covers }];
    });
    const least = Math.min(...nearest.map(({ span }) => distance(span)));
    const found = nearest.filter(({ span, covers }) => covers || distance(span) < least + 4);
    this.overlay.replaceChildren(svg("path", { class: "cursor", d: `M${x} ${MARGIN.top}V${this.bottom}` }));
    for (const { run, span } of found) {
      const dot = { class: "dot", cx: this.x(span.step), cy: this.y(span.line), r: 4 };
      if (dot.cy >= MARGIN.top && dot.cy <= this.bottom)
        this.overlay.append(inColourOf(run, svg("circle", dot)));
    }
    return found;
  }

  brush(from, to) {
    const box = { x: Math.min(from, to), width: Math.abs(to - from), y: MARGIN.top };
    this.overlay.replaceChildren(svg("rect", { class: "brush", ...box, height: this.bottom - MARGIN.top }));
  }
}
