// Host against device. Each piece is coloured by its cause, and leads to its line.
const WORKING = ["compute", "copy", "communication"];
const LANE_HEIGHT = 46;
const NARROWEST_US = 5;

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function pieceAt(lane, us) {
  let [low, high] = [0, lane.causes.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (lane.edges_us[middle] <= us) low = middle;
    else high = middle - 1;
  }
  return low;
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

function describe(lane, piece, { labels, places }) {
  const ms = (lane.edges_us[piece + 1] - lane.edges_us[piece]) / 1000;
  const parts = [element("p", "", `${lane.name}: ${data.causes[lane.causes[piece]]} for ${figure(ms)} ms`)];
  if (lane.labels[piece] >= 0) parts.push(element("pre", "", labels[lane.labels[piece]]));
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

function drawTimeline(holder, detail) {
  const { lanes } = detail;
  const device = lanes.at(-1);
  const spanUs = Math.max(device.edges_us.at(-1), NARROWEST_US);
  const lengthOf = (piece) => device.edges_us[piece + 1] - device.edges_us[piece];
  const gaps = [...device.causes.keys()].filter((piece) => !WORKING.includes(data.causes[device.causes[piece]]));
  gaps.sort((one, other) => lengthOf(other) - lengthOf(one));
  let chosen = null;
  let gapsSeen = 0;

  function draw(chart) {
    const { ctx, bbox } = chart;
    const each = bbox.height / lanes.length;
    ctx.save(); // uPlot takes its own colours to be still in force.
    const colours = data.causes.map(colour);
    lanes.forEach((lane, row) => drawLane(chart, lane, bbox.top + row * each + 4, each - 8, colours));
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
    height: LANE_HEIGHT * lanes.length + 60,
    legend: none,
    cursor: { y: false, points: none, drag: { dist: 6 } },
    scales: { x: { time: false }, y: { range: [0, lanes.length] } },
    axes: [
      axis({ space: 90, values: (_, ticks) => ticks.map((us) => `${Number((us / 1000).toFixed(4))} ms`) }),
      axis({ size: 44, grid: none, ticks: none, ...names }),
    ],
    series: [{}, { paths: () => null, points: none }],
    hooks: { draw: [draw] },
  };
  const chart = plot(holder, options, [[0, spanUs], [0, 0]]);

  function show(middleUs, widthUs) {
    const width = Math.min(Math.max(widthUs, NARROWEST_US), spanUs);
    const min = Math.min(Math.max(middleUs - width / 2, 0), spanUs - width);
    chart.setScale("x", { min, max: min + width });
  }
  function move(zoom, shift) {
    const { min, max } = chart.scales.x;
    show((min + max) / 2 + shift * (max - min), (max - min) / zoom);
  }
  function choose(row, piece) {
    chosen = { row, piece };
    describe(lanes[row], piece, detail);
    chart.redraw(false);
  }
  function nextGap() {
    if (!gaps.length) return;
    const piece = gaps[gapsSeen++ % gaps.length];
    choose(lanes.length - 1, piece);
    show(device.edges_us[piece] + lengthOf(piece) / 2, 4 * lengthOf(piece));
  }

  const actions = [
    ["zoom-in", ["+", "="], () => move(2, 0)],
    ["zoom-out", ["-"], () => move(0.5, 0)],
    ["zoom-all", ["0"], () => show(0, spanUs)],
    ["next-gap", ["n", "N"], nextGap],
    [null, ["ArrowLeft"], () => move(1, -0.25)],
    [null, ["ArrowRight"], () => move(1, 0.25)],
  ];
  for (const [id, , action] of actions) if (id) document.getElementById(id).onclick = action;
  holder.onkeydown = (event) => {
    const action = actions.find(([, keys]) => keys.includes(event.key))?.[2];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  };
  chart.over.onclick = (event) => {
    const row = Math.min(Math.floor((event.offsetY / chart.over.clientHeight) * lanes.length), lanes.length - 1);
    choose(row, pieceAt(lanes[row], chart.posToVal(event.offsetX, "x")));
  };
  for (const cause of new Set(lanes.flatMap((lane) => lane.causes).sort((a, b) => a - b))) {
    const entry = element("span", "", data.causes[cause]);
    entry.prepend(element("i", data.causes[cause], ""));
    document.getElementById("key").append(entry);
  }
}

if (data.detail?.lanes.length) drawTimeline(document.getElementById("timeline"), data.detail);
