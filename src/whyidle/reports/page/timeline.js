// Host against device. Each piece is coloured by its cause, and leads to its line.
const WORKING = ["compute", "copy", "communication"];
const LANE_HEIGHT = 46;
const NARROWEST_US = 5;

// The place of the last value that is at most `us`, or 0.
function lastAtOrBefore(sorted, us) {
  let [low, high] = [0, sorted.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (sorted[middle] <= us) low = middle;
    else high = middle - 1;
  }
  return low;
}

const pieceAt = (lane, us) => Math.min(lastAtOrBefore(lane.edges_us, us), lane.causes.length - 1);

function operatorAt({ start_us, end_us, labels }, us) {
  const latest = lastAtOrBefore(start_us, us);
  // Another thread's may have begun earlier, and last longer.
  for (let place = latest; place >= Math.max(latest - 64, 0); place--) {
    if (start_us[place] <= us && us < end_us[place]) return labels[place];
  }
  return -1;
}

// A column of pixels is shared among its causes, so that many tiny gaps show as what they add up to.
function drawLane(chart, lane, top, height, colours) {
  const { ctx, bbox, scales } = chart;
  const perPixel = (scales.x.max - scales.x.min) / bbox.width;
  let piece = pieceAt(lane, scales.x.min);
  for (let column = 0; column < bbox.width; column++) {
    const from = scales.x.min + column * perPixel;
    const shares = new Float32Array(colours.length);
    for (; piece < lane.causes.length; piece++) {
      const end = lane.edges_us[piece + 1];
      shares[lane.causes[piece]] += (Math.min(end, from + perPixel) - Math.max(lane.edges_us[piece], from)) / perPixel;
      if (end > from + perPixel) break;
    }
    let bottom = top + height;
    shares.forEach((share, cause) => {
      if (share <= 0) return;
      ctx.fillStyle = colours[cause];
      ctx.fillRect(bbox.left + column, (bottom -= share * height), 1, share * height);
    });
  }
}

function describe(lane, us, { labels, places, operators, step_edges_us, first_step }) {
  const piece = pieceAt(lane, us);
  const cause = data.causes[lane.causes[piece]];
  const ms = (lane.edges_us[piece + 1] - lane.edges_us[piece]) / 1000;
  const step = step_edges_us.length ? `Step ${first_step + lastAtOrBefore(step_edges_us.slice(0, -1), us)} · ` : "";
  const parts = [element("p", "", `${step}${lane.name}: ${cause} for ${figure(ms)} ms (${data.meanings[cause]})`)];
  const label = lane.name === "GPU" ? lane.labels[piece] : operatorAt(operators, us);
  if (label >= 0) parts.push(element("pre", "", labels[label]));
  for (const each of places[lane.places[piece]] ?? []) {
    const file = each.file.split("/").slice(-2).join("/");
    const row = element("div", "place", "");
    row.append(element("span", "file", `${each.role === "caller" ? "from " : ""}${file}:${each.line}`), " ");
    row.append(element("code", "", each.code ?? each.function));
    parts.push(row);
  }
  if (parts.length === 1) parts.push(element("p", "faint", "No line was recorded here."));
  document.getElementById("chosen").replaceChildren(...parts);
}

function drawSteps(chart, { step_edges_us, first_step }) {
  const { ctx, bbox } = chart;
  Object.assign(ctx, { fillStyle: colour("text"), textAlign: "left", textBaseline: "bottom", font: `${12 * devicePixelRatio}px system-ui` });
  const edges = step_edges_us.map((us) => chart.valToPos(us, "x", true));
  edges.slice(0, -1).forEach((from, place) => {
    const [left, right] = [Math.max(from, bbox.left), Math.min(edges[place + 1], bbox.left + bbox.width)];
    if (right <= left) return;
    if (from >= bbox.left) ctx.fillRect(from, bbox.top - 14 * devicePixelRatio, devicePixelRatio, bbox.height + 14 * devicePixelRatio);
    if (right - left > 60 * devicePixelRatio) ctx.fillText(`step ${first_step + place}`, left + 4, bbox.top);
  });
}

function drawTimeline(holder, timeline) {
  const { lanes, step_edges_us: steps } = timeline;
  const device = lanes.at(-1);
  const spanUs = Math.max(device.edges_us.at(-1), NARROWEST_US);
  const lengthOf = (piece) => device.edges_us[piece + 1] - device.edges_us[piece];
  const middleOf = (piece) => device.edges_us[piece] + lengthOf(piece) / 2;
  const gaps = [...device.causes.keys()].filter((piece) => !WORKING.includes(data.causes[device.causes[piece]]));
  gaps.sort((one, other) => lengthOf(other) - lengthOf(one));
  let chosen = null;
  let gapsSeen = 0; // In this view.

  function draw(chart) {
    const { ctx, bbox } = chart;
    const each = bbox.height / lanes.length;
    ctx.save(); // uPlot takes its own colours to be still in force.
    const colours = data.causes.map(colour);
    lanes.forEach((lane, row) => drawLane(chart, lane, bbox.top + row * each + 4, each - 8, colours));
    drawSteps(chart, timeline);
    holder.dataset.chosen = chosen?.us ?? "";
    holder.dataset.range = `${chart.scales.x.min} ${chart.scales.x.max}`;
    if (chosen) outline(chart, each);
    ctx.restore();
  }

  function outline(chart, each) {
    const { ctx, bbox } = chart;
    const inside = (us) => Math.min(Math.max(chart.valToPos(us, "x", true), bbox.left), bbox.left + bbox.width);
    const [from, to] = [0, 1].map((side) => inside(lanes[chosen.row].edges_us[chosen.piece + side]));
    Object.assign(ctx, { strokeStyle: colour("text"), lineWidth: 2 * devicePixelRatio });
    if (to > from) ctx.strokeRect(from, bbox.top + chosen.row * each + 4, to - from, each - 8);
  }

  const none = { show: false };
  const names = { splits: () => lanes.map((_, row) => lanes.length - row - 0.5), values: () => lanes.map((lane) => lane.name) };
  const options = {
    height: LANE_HEIGHT * lanes.length + 70,
    padding: [20, 16, 0, 0],
    legend: none,
    cursor: { y: false, points: none, drag: { dist: 6 } },
    scales: { x: { time: false }, y: { range: [0, lanes.length] } },
    axes: [
      axis({ space: 90, values: (_, ticks) => ticks.map((us) => `${Number((us / 1000).toFixed(4))} ms`) }),
      axis({ size: 44, grid: none, ticks: none, ...names }),
    ],
    series: [{}, { paths: () => null, points: none }],
    hooks: { draw: [draw], setScale: [() => (gapsSeen = 0)] },
  };
  const chart = plot(holder, options, [[0, spanUs], [0, 0]]);

  function show(middleUs, widthUs) {
    const width = Math.min(Math.max(widthUs, NARROWEST_US), spanUs);
    const min = Math.min(Math.max(middleUs - width / 2, 0), spanUs - width);
    chart.setScale("x", { min, max: min + width });
  }
  function move(zoom, shift) {
    const { min, max } = chart.scales.x;
    const isInView = chosen?.us >= min && chosen.us <= max;
    show((isInView && !shift ? chosen.us : (min + max) / 2) + shift * (max - min), (max - min) / zoom);
  }
  function choose(row, us) {
    chosen = { row, us, piece: pieceAt(lanes[row], us) };
    describe(lanes[row], us, timeline);
    chart.redraw(false);
  }
  function nextGap() {
    const { min, max } = chart.scales.x;
    const visible = gaps.filter((piece) => device.edges_us[piece] < max && device.edges_us[piece + 1] > min);
    const within = (piece) => Math.min(device.edges_us[piece + 1], max) - Math.max(device.edges_us[piece], min);
    visible.sort((one, other) => within(other) - within(one));
    if (visible.length) choose(lanes.length - 1, Math.min(Math.max(middleOf(visible[gapsSeen++ % visible.length]), min), max - 1e-3));
  }
  function goToStep(change) {
    const { min, max } = chart.scales.x;
    if (steps.length < 2) return;
    const here = lastAtOrBefore(steps.slice(0, -1), (min + max) / 2);
    const isOnStep = max - min <= 1.001 * Math.max(steps[here + 1] - steps[here], NARROWEST_US);
    const place = Math.min(Math.max(isOnStep ? here + change : lastAtOrBefore(steps.slice(0, -1), min), 0), steps.length - 2);
    show((steps[place] + steps[place + 1]) / 2, steps[place + 1] - steps[place]);
    const text = `Step ${timeline.first_step + place}: ${figure((steps[place + 1] - steps[place]) / 1000)} ms`;
    document.getElementById("chosen").replaceChildren(element("p", "", text));
  }

  const actions = [
    ["zoom-in", ["+", "="], () => move(2, 0)],
    ["zoom-out", ["-"], () => move(0.5, 0)],
    ["zoom-all", ["0"], () => ((gapsSeen = 0), show(0, spanUs))],
    ["previous-step", ["["], () => goToStep(-1)],
    ["next-step", ["]"], () => goToStep(1)],
    ["next-gap", ["n", "N"], nextGap],
    [null, ["ArrowLeft"], () => move(1, -0.25)],
    [null, ["ArrowRight"], () => move(1, 0.25)],
  ];
  for (const [id, , action] of actions) if (id) document.getElementById(id).onclick = action;
  holder.closest("section").onkeydown = (event) => {
    const action = actions.find(([, keys]) => keys.includes(event.key))?.[2];
    if (!action || event.target.matches("select") || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  };
  function pointAt(event) {
    const row = Math.floor((event.offsetY / chart.over.clientHeight) * lanes.length);
    choose(Math.min(Math.max(row, 0), lanes.length - 1), chart.posToVal(event.offsetX, "x"));
  }
  let touchedAt = null;
  chart.over.onclick = pointAt;
  chart.over.onpointerdown = (event) => (touchedAt = event.clientX);
  chart.over.onpointermove = (event) => {
    if (event.pointerType !== "touch") return event.buttons || pointAt(event);
    move(1, (touchedAt - event.clientX) / chart.over.clientWidth);
    touchedAt = event.clientX;
  };
  const causes = [...new Set(lanes.flatMap((lane) => lane.causes).sort((one, other) => one - other))].map((each) => data.causes[each]);
  const entries = causes.map((cause) => element("span", "", `${cause}: ${data.meanings[cause]}`));
  entries.forEach((entry, place) => entry.prepend(element("i", causes[place], "")));
  document.getElementById("key").replaceChildren(...entries);
  document.getElementById("chosen").replaceChildren();
  return chart;
}

if (data.detail?.timelines.length) {
  const [holder, choice] = ["timeline", "device"].map((id) => document.getElementById(id));
  let chart = drawTimeline(holder, data.detail.timelines[0]);
  choice?.addEventListener("change", () => {
    chart.destroy();
    chart = drawTimeline(holder, data.detail.timelines[choice.selectedIndex]);
  });
}
