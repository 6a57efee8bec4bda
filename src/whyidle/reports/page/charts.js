// The line charts. Whatever comes from the job is only ever set as text.
const data = JSON.parse(document.getElementById("data").textContent);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const figure = (value) => (value == null ? "" : (value >= 100 ? Math.round(value) : Number(value.toPrecision(3))).toLocaleString("en"));
const LINE_COLOURS = ["faint", "compute", "communication", "input", "python", "sync", "checkpoint", "dispatch"];
const DIP_COLOURS = ["input", "evaluation", "sync", "checkpoint", "compile"];

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function axis(options = {}) {
  const grid = { stroke: () => colour("rule"), width: 1 };
  return { stroke: () => colour("faint"), grid, ticks: grid, ...options };
}

function plot(holder, options, values) {
  const chart = new uPlot({ width: holder.clientWidth, ...options }, values, holder);
  new ResizeObserver(() => chart.root.isConnected && chart.setSize({ width: holder.clientWidth, height: options.height })).observe(holder);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => chart.redraw(false, true));
  return chart;
}

function line(label, name, options = {}) {
  const value = (_, number) => figure(number);
  return { label, stroke: () => colour(name), width: 1.5, value, ...options };
}

// Each line is a series with its own x and y values. A null among the y values leaves a gap.
function lineChart(holder, x, lines, { height = 170, range, most, fromZero = true, scale = {}, ...others } = {}) {
  const y = fromZero ? { range: (_, least, highest) => [0, most ?? (1.05 * highest || 1)] } : {};
  const options = {
    height,
    scales: { x: { time: false, ...(range && { range: (_, from, to) => [from ?? range[0], to ?? range[1]] }), ...scale }, y },
    axes: [axis({ values: (_, ticks) => ticks.map(figure) }), axis({ size: 76, values: (_, ticks) => ticks.map(figure) })],
    series: [{ label: x, value: (_, number) => figure(number) }, ...lines.map(([series]) => series)],
    ...others,
  };
  const chart = plot(holder, options, uPlot.join(lines.map(([, xs, ys]) => [xs, ys])));
  if (range) chart.setScale("x", { min: range[0], max: range[1] });
  chart.root.chart = chart;
  return chart;
}

// Shades and names stretches of the run, such as its start-up.
function shade(chart, stretches) {
  const { ctx, bbox } = chart;
  ctx.save();
  Object.assign(ctx, { textAlign: "left", textBaseline: "top", font: `${11 * devicePixelRatio}px system-ui` });
  for (const [name, ...ends] of stretches) {
    const [left, right] = ends.map((at) => Math.min(Math.max(chart.valToPos(at, "x", true), bbox.left), bbox.left + bbox.width));
    ctx.fillStyle = "rgb(128 128 128 / 18%)";
    ctx.fillRect(left, bbox.top, right - left, bbox.height);
    ctx.fillStyle = colour("faint");
    if (right - left > ctx.measureText(name).width + 6) ctx.fillText(name, left + 3, bbox.top + 2);
  }
  ctx.restore();
}

// The arrow keys move the cursor from reading to reading.
function followKeys(chart, label) {
  Object.assign(chart.root, { tabIndex: 0, ariaLabel: label });
  chart.root.onkeydown = (event) => {
    const change = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!change) return;
    event.preventDefault();
    const place = Math.min(Math.max((chart.cursor.idx ?? -1) + change, 0), chart.data[0].length - 1);
    chart.setCursor({ left: chart.valToPos(chart.data[0][place], "x"), top: 10 }, true, true);
  };
}

const dots = (name, size = 8) => ({ paths: () => null, points: { show: true, size, fill: () => colour(name) } });
const stallText = (each) =>
  `Step ${each.step}, at ${figure(each.at_s)} s, took ${figure(each.ms)} ms. That is ${figure(each.lost_ms)} ms more than usual, mostly ${each.cause}: ${data.meanings[each.cause]}.`;

function followStalls(chart, stalls) {
  document.getElementById("stalls").append(...stalls.map((each) => element("li", "", stallText(each))));
  const pixels = (each) => [chart.valToPos(each.at_s, "x"), chart.valToPos(each.ms, "y")];
  chart.root.dotOf = (index) => pixels(stalls[index]);
  chart.over.onpointermove = chart.over.onpointerdown = (event) => {
    const distance = (each) => Math.hypot(pixels(each)[0] - event.offsetX, pixels(each)[1] - event.offsetY);
    const nearest = stalls.reduce((best, each) => (distance(each) < distance(best) ? each : best));
    if (distance(nearest) < 14) document.getElementById("stall").textContent = stallText(nearest);
  };
}

function drawRun(holder, { step_ms, stalls, gpu_percent, dips, busy_cores, startup_s, profiled_s }) {
  const all = [step_ms, gpu_percent, busy_cores].filter(Boolean);
  const range = [0, Math.max(...all.map((each) => each.at_s.at(-1)))];
  const stretches = [...(startup_s ? [["start-up", 0, startup_s]] : []), ...profiled_s.map((each) => ["profiled", ...each])];
  const draw = (lines, options) => {
    const shared = { range, cursor: { sync: { key: "run" }, y: false }, hooks: { drawClear: [(chart) => shade(chart, stretches)] } };
    const chart = lineChart(holder, "seconds", lines, { ...shared, ...options });
    followKeys(chart, lines[0][0].label);
    return chart;
  };
  const of = (series, each) => [series, each.at_s, each.values];
  if (step_ms) {
    const points = new Map(step_ms.at_s.map((at, place) => [at, step_ms.values[place]]));
    for (const [from, to] of profiled_s) points.set((from + to) / 2, null);
    const times = [...points.keys()].sort((one, other) => one - other);
    const lines = [[line(step_ms.is_averaged ? "mean step, ms" : "step, ms", "communication"), times, times.map((at) => points.get(at))]];
    if (stalls.length) lines.push([line("stall, ms", "sync", dots("sync")), stalls.map((each) => each.at_s), stalls.map((each) => each.ms)]);
    const chart = draw(lines, {});
    if (stalls.length) followStalls(chart, stalls);
  }
  if (gpu_percent) {
    const marks = [...new Set(dips.map((each) => each.cause))].map((cause, number) => {
      const [own, name] = [dips.filter((each) => each.cause === cause), cause ? DIP_COLOURS[number % DIP_COLOURS.length] : "faint"];
      return [line(`dip: ${cause ?? "no known cause"}`, name, dots(name)), own.map((each) => each.at_s), own.map((each) => each.percent)];
    });
    draw([of(line("GPU busy, %", "compute"), gpu_percent), ...marks], { height: 150, most: 100 });
  }
  if (busy_cores) draw([of(line("CPU cores busy", "python"), busy_cores)], { height: 130 });
}

function drawCurve(holder, curve) {
  const points = curve.points.filter((each) => each.batch_size);
  const unit = points.some((each) => each.tokens_per_s) ? "tokens" : "samples";
  const of = (series, some) => [series, some.map((each) => each.batch_size), some.map((each) => each[`${unit}_per_s`])];
  const kindOf = (each) =>
    each.fix === curve.recommended ? "chosen" : each.learns_as_well === false ? "learns less" : each.loss == null ? "loss not checked" : "same loss";
  const lines = [of(line(`${unit} a second`, "faint", { points: { show: false } }), points)];
  for (const [kind, name, size] of [["chosen", "compute", 15], ["same loss", "communication", 8], ["learns less", "sync", 8], ["loss not checked", "faint", 8]]) {
    const own = points.filter((each) => kindOf(each) === kind);
    if (own.length) lines.push(of(line(kind, name, dots(name, size)), own));
  }
  // On a logarithmic axis, the nearest point on the screen is not the nearest in value.
  const distance = (chart, place) => Math.abs(chart.valToPos(chart.data[0][place], "x") - chart.cursor.left);
  const dataIdx = (chart) => [...chart.data[0].keys()].reduce((best, each) => (distance(chart, each) < distance(chart, best) ? each : best));
  if (points.length) followKeys(lineChart(holder, "batch size", lines, { height: 220, scale: { distr: 3, log: 2 }, cursor: { dataIdx } }), "Batch sizes");
}

function drawLosses(holder, curves) {
  const named = (each, number) => line(each.label, LINE_COLOURS[number % LINE_COLOURS.length]);
  const lines = curves.map((each, number) => [named(each, number), each.samples, each.losses]);
  lineChart(holder, "samples", lines, { height: 240, fromZero: false });
}

for (const [id, draw, values] of [["run", drawRun, data.detail], ["curve", drawCurve, data.curve], ["losses", drawLosses, data.losses]]) {
  const holder = document.getElementById(id);
  if (holder) draw(holder, values);
}

let closedForScreen = [];
addEventListener("beforeprint", () => {
  closedForScreen = [...document.querySelectorAll("details:not([open])")];
  for (const each of closedForScreen) each.open = true;
});
addEventListener("afterprint", () => closedForScreen.forEach((each) => (each.open = false)));
