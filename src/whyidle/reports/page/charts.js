// The line charts. Whatever comes from the job is only ever set as text.
const data = JSON.parse(document.getElementById("data").textContent);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const figure = (value) => (value == null ? "" : (value >= 100 ? Math.round(value) : Number(value.toPrecision(3))).toLocaleString("en"));
const LINE_COLOURS = ["faint", "compute", "communication", "input", "python", "sync", "checkpoint", "dispatch"];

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
  return { label, stroke: () => colour(name), width: 1.5, spanGaps: true, value, ...options };
}

function lineChart(holder, x, lines, { height = 170, range, fromZero = true, scale = {} } = {}) {
  const y = fromZero ? { range: (_, least, most) => [0, 1.05 * most || 1] } : {};
  const options = {
    height,
    scales: { x: { time: false, ...(range && { range: (_, from, to) => [from ?? range[0], to ?? range[1]] }), ...scale }, y },
    axes: [axis({ values: (_, ticks) => ticks.map(figure) }), axis({ size: 76, values: (_, ticks) => ticks.map(figure) })],
    series: [{ label: x, value: (_, number) => figure(number) }, ...lines.map(([series]) => series)],
  };
  const chart = plot(holder, options, uPlot.join(lines.map(([, xs, ys]) => [xs, ys])));
  if (range) chart.setScale("x", { min: range[0], max: range[1] });
  return chart;
}

const dots = (name) => ({ paths: () => null, points: { show: true, size: 8, fill: () => colour(name) } });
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

function drawRun(holder, { step_ms, stalls, gpu_percent, busy_cores }) {
  const all = [step_ms, gpu_percent, busy_cores].filter(Boolean);
  const range = [0, Math.max(...all.map((each) => each.at_s.at(-1)))];
  const of = (series, each) => [series, each.at_s, each.values];
  if (step_ms) {
    const lines = [of(line("step, ms", "communication"), step_ms)];
    // The legend would show the value of whichever step is nearest.
    const marks = line("stall", "sync", { ...dots("sync"), value: () => "" });
    if (stalls.length) lines.push([marks, stalls.map((each) => each.at_s), stalls.map((each) => each.ms)]);
    const chart = lineChart(holder, "seconds", lines, { range });
    if (stalls.length) followStalls(chart, stalls);
  }
  if (gpu_percent) lineChart(holder, "seconds", [of(line("GPU busy, %", "compute"), gpu_percent)], { range, height: 130 });
  if (busy_cores) lineChart(holder, "seconds", [of(line("CPU cores busy", "python"), busy_cores)], { range, height: 130 });
}

function drawCurve(holder, curve) {
  const points = curve.points.filter((each) => each.batch_size);
  const unit = points.some((each) => each.tokens_per_s) ? "tokens" : "samples";
  const of = (series, some) => [series, some.map((each) => each.batch_size), some.map((each) => each[`${unit}_per_s`])];
  const [worse, sound] = [true, false].map((wanted) => points.filter((each) => (each.learns_as_well === false) === wanted));
  const lines = [of(line(`${unit} a second`, "compute", { points: { show: true, size: 7 } }), sound)];
  if (worse.length) lines.push(of(line("learns less", "sync", dots("sync")), worse));
  if (points.length) lineChart(holder, "batch size", lines, { height: 220, scale: { distr: 3, log: 2 } });
}

function drawLosses(holder, curves) {
  const named = (each, number) => line(each.label, LINE_COLOURS[number % LINE_COLOURS.length]);
  const lines = curves.map((each, number) => [named(each, number), each.at_s, each.losses]);
  lineChart(holder, "seconds", lines, { height: 240, fromZero: false });
}

for (const [id, draw, values] of [["run", drawRun, data.detail], ["curve", drawCurve, data.curve], ["losses", drawLosses, data.losses]]) {
  const holder = document.getElementById(id);
  if (holder) draw(holder, values);
}
