// Text reaches the page only as text nodes, or through `escapeHtml` in a chart.
"use strict";

const REFRESH_INTERVAL_MS = 2000;
const METRIC_LABELS = { auc: "AUC", log_loss: "Log loss", mae: "MAE", accuracy: "Accuracy" };
const STATES_BY_SEVERITY = ["unreadable", "paused", "held", "stopped", "waiting", "pinned", "learning", "loading"];
const page = { requestId: 0, timer: 0, metric: null, lags: [], rendered: new Map() };

const $ = (id) => document.getElementById(id);
const getColor = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const formatCount = (n) => (n == null ? "–" : n.toLocaleString("en"));
const formatNumber = (x) => (x == null ? "?" : String(+x.toPrecision(2)));
const formatVersion = (n) => (n == null ? "none yet" : `v${n}`);
const getColumn = (rows, key) => rows.map((row) => row[key]);
const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
const formatTimestamp = (seconds) => new Date(seconds * 1000).toISOString().slice(0, 19).replace("T", " ");
const formatAge = (now, then) => (then == null ? "never" : `${formatDuration(Math.max(now - then, 0))} ago`);
const createBadge = (state) => createElement("span", { className: `badge ${state}` }, state.replace("_", " "));
const createMutedText = (text) => createElement("span", { className: "muted" }, text);

function formatDuration(seconds) {
  const units = [["d", 172800, 86400], ["h", 3600, 3600], ["min", 120, 60], ["s", 0, 1]];
  const [unit, , size] = units.find(([, minSeconds]) => seconds >= minSeconds);
  return `${+(seconds / size).toFixed(seconds / size < 10 ? 1 : 0)} ${unit}`;
}

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Callers skip rendering unchanged content, which preserves text selection and chart zoom.
function recordIfChanged(id, content) {
  const isUnchanged = page.rendered.get(id) === content;
  page.rendered.set(id, content);
  return !isUnchanged;
}

function renderChildren(id, ...children) {
  if (!recordIfChanged(id, children.map((child) => child.outerHTML).join())) return;
  Plotly.purge($(id));
  $(id).replaceChildren(...children);
}

function renderPlaceholder(id, text) {
  renderChildren(id, createElement("div", { className: "empty" }, text));
}

function renderTiles(id, values) {
  renderChildren(id, ...Object.entries(values).map(([name, value]) => createElement("div", {}, createMutedText(name), createElement("b", {}, value))));
}

function renderTable(id, header, rows, placeholder) {
  const createRow = (tag) => (cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  if (rows.length) renderChildren(id, createElement("table", {}, createRow("th")(header), ...rows.map(createRow("td"))));
  else renderPlaceholder(id, placeholder);
}

function renderChart(id, traces, { xaxis, yaxis, ...layout }, placeholder) {
  if (!traces[0]?.x.length) return renderPlaceholder(id, placeholder);
  const axis = { gridcolor: getColor("line"), zeroline: false, ticklabelstandoff: 5, automargin: true, fixedrange: id !== "quality" };
  layout = {
    height: 150, margin: { l: 8, r: 8, t: 8, b: 8 }, showlegend: false, uirevision: location.hash + page.metric,
    font: { family: "system-ui, sans-serif", size: 11.5, color: getColor("muted") },
    paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", hovermode: "closest",
    xaxis: { ...axis, showgrid: false, ...xaxis }, yaxis: { ...axis, ...yaxis }, ...layout,
  };
  if (!recordIfChanged(id, JSON.stringify([traces, layout]))) return;
  $(id).querySelector(".empty")?.remove();
  Plotly.react($(id), traces, layout, { displayModeBar: false, responsive: true });
}

function buildLineTrace(x, y, overrides) {
  const mode = x.length > 1 ? "lines" : "markers";
  return { x, y, mode, line: { color: getColor("blue"), width: 2 }, hoverinfo: "x+y", ...overrides };
}

function buildMarkerTrace(x, y, colorName, symbol, overrides) {
  return { x, y, mode: "markers", marker: { color: getColor(colorName), symbol, size: 8 }, hoverinfo: "text", ...overrides };
}

function formatEffect(record) {
  return record.effect == null ? "" : `${formatNumber(record.effect)} (${formatNumber(record.lower)} to ${formatNumber(record.upper)})`;
}

function showFleet({ now, models }) {
  const unhealthy = models.filter((m) => STATES_BY_SEVERITY.indexOf(m.state) < STATES_BY_SEVERITY.indexOf("waiting"));
  renderTiles("totals", {
    Models: formatCount(models.length),
    Learning: formatCount(models.filter((m) => m.state === "learning").length),
    "Need attention": formatCount(unhealthy.length),
    "Rows trained": formatCount(sum(getColumn(models, "trained"))),
    "Lag, in rows": formatCount(sum(getColumn(models, "lag"))),
    "Worker time this month": formatDuration(3600 * sum(getColumn(models, "hours"))),
  });
  models.sort((a, b) => STATES_BY_SEVERITY.indexOf(a.state) - STATES_BY_SEVERITY.indexOf(b.state) || a.name.localeCompare(b.name));
  const header = ["Model", "State", "Champion", "Challengers", "Rows trained", "Lag", "Drifted", "Last commit", "Why"];
  const rows = models.map((m) => [
    createElement("a", { href: `#/${m.name}` }, m.name), createBadge(m.state), formatVersion(m.champion),
    ...[m.contending, m.trained, m.lag, m.drifted].map(formatCount), formatAge(now, m.committed_at), createMutedText(m.why[0] ?? ""),
  ]);
  renderTable("models", header, rows, "This server has no models.");
}

function showModel(model) {
  const { status } = model;
  renderChildren("state", createBadge(model.state));
  renderTiles("tiles", {
    [status.previous ? `Champion, on probation against v${status.previous}` : "Champion"]: formatVersion(model.champion),
    Rounds: formatCount(status.rounds),
    "Rows trained": formatCount(model.trained),
    "Held out / rejected": ["held_out", "rejected"].map((key) => formatCount(status.rows[key] + status.history[key])).join(" / "),
    "Lag, in rows": formatCount(model.lag),
    "Last commit": formatAge(model.now, model.committed_at),
  });
  renderChildren("why", ...model.why.map((text) => createElement("li", {}, text)));
  for (const show of [showQuality, showEvidence, showDecisions, showLineage, showDrift, showCosts]) show(model);
}

function getTimeSeries(model, key) {
  const getX = (row) => (model.timed ? formatTimestamp(row.clock) : row.clock);
  const points = model.points.filter((point) => key in point).sort((a, b) => a.clock - b.clock);
  return { getX, x: points.map(getX), y: getColumn(points, key) };
}

function showQuality(model) {
  const keys = new Set([...Object.keys(METRIC_LABELS), ...model.points.flatMap(Object.keys)]);
  const metrics = [...keys].filter((key) => !["clock", "loader_wait"].includes(key) && model.points.some((point) => key in point));
  const metric = metrics.includes(page.metric) ? page.metric : metrics[0];
  renderChildren("figures", ...metrics.map((key) => {
    const onclick = () => ((page.metric = key), refresh());
    return createElement("button", { onclick, ariaPressed: String(key === metric) }, METRIC_LABELS[key] ?? key);
  }));
  const { getX, x, y } = getTimeSeries(model, metric);
  const changeTraces = [["promoted", "green", "triangle-up"], ["rolled_back", "amber", "triangle-down"]].map(([outcome, ...markerStyle]) => {
    const matching = model.turns.filter((change) => change.outcome === outcome && change.clock != null);
    const text = matching.map((change) => escapeHtml(`v${change.version} by ${change.by}: ${change.reason} ${formatEffect(change)}`));
    return buildMarkerTrace(matching.map(getX), matching.map(() => 0), ...markerStyle, { text, yaxis: "y2", name: outcome.replace("_", " ") });
  });
  renderChart("quality", [buildLineTrace(x, y, { name: METRIC_LABELS[metric] ?? metric }), ...changeTraces], {
    height: 290, showlegend: true, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { anchor: "y2", title: { text: model.timed ? "Event time (UTC)" : "Rows scored", font: { size: 11.5 } } },
    yaxis: { domain: [0.1, 1] }, yaxis2: { domain: [0, 0.08], visible: false, fixedrange: true },
  }, "Quality appears once a champion has been scored on new labelled rows.");
}

function showEvidence({ challengers }) {
  const y = challengers.map((c) => `v${c.version} ${c.stage === "evidence" ? "" : c.stage} `);
  const hovertext = challengers.map((c) => `${formatCount(c.rows)} rows ${formatEffect(c)}<br>waits for ${escapeHtml(c.waiting_for)}`);
  const buildBarTrace = (key, sign, colorName) => ({
    type: "bar", orientation: "h", y, x: challengers.map((c) => sign * Math.min(Math.max(c[key], 0), 1.15)),
    text: challengers.map((c) => (c[key] > 0.005 ? `${Math.round(100 * c[key])}%` : "")), textposition: "auto",
    marker: { color: getColor(colorName) }, hovertext, hoverinfo: "text", width: 0.6,
  });
  const buildThresholdLine = (x, colorName) => ({
    type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", line: { color: getColor(colorName), width: 1.5, dash: "dot" },
  });
  const start = buildMarkerTrace(y.map(() => 0), y, "muted", "circle", { text: hovertext });
  renderChart("evidence", [buildBarTrace("win", 1, "green"), buildBarTrace("defeat", -1, "red"), start], {
    height: 60 + 32 * y.length, barmode: "overlay", shapes: [buildThresholdLine(-1, "red"), buildThresholdLine(1, "green")],
    xaxis: { range: [-1.2, 1.2], tickvals: [-1, 0, 1], ticktext: ["loses", "no evidence", "wins"] },
    yaxis: { type: "category" },
  }, "No version is challenging the champion.");
}

function showDecisions(model) {
  $("level").textContent = `the range holds at an error level of ${model.level}`;
  const formatReason = (d) => [d.reason, d.by === "gate" ? "" : `by ${d.by}`].filter(Boolean).join(", ");
  const changeRows = model.turns.toReversed().map((d) => [
    d.champion == null ? formatVersion(d.version) : `v${d.champion} → v${d.version}`, createBadge(d.outcome), formatReason(d),
    formatEffect(d), d.rows ? formatCount(d.rows) : "", createMutedText(formatTimestamp(d.time).slice(5, 16)),
  ]);
  const header = ["Versions", "", "Why", `Fall in ${model.loss}`, "Rows", "When (UTC)"];
  renderTable("turns", header, changeRows, "There is no champion yet.");
  const decisionRows = model.verdicts.toReversed().map((d) => [formatVersion(d.version), createBadge(d.outcome), formatReason(d), formatEffect(d)]);
  renderTable("verdicts", ["Version", "", "Why", header[3]], decisionRows, "No challenger was turned down lately.");
}

function showLineage({ branches, turns, challengers, champion }) {
  const findBranch = (n) => branches.find((branch) => branch.first <= n && n <= branch.last);
  const lanes = [];
  for (const branch of branches) {
    branch.lane = lanes.findIndex((lane) => lane.last === branch.parent && lane.line === branch.line);
    if (branch.lane < 0) branch.lane = lanes.length;
    lanes[branch.lane] = branch;
  }
  const lines = branches.map(({ first, last, lane, parent }) => {
    const [x, y] = findBranch(parent) ? [[parent], [findBranch(parent).lane]] : [[], []];
    const line = { color: getColor("muted"), width: 1.5, shape: "vh" };
    return buildLineTrace([...x, first, last], [...y, lane, lane], { line, mode: "lines+markers", marker: { size: 5 }, hoverinfo: "x" });
  });
  const buildNodeTrace = (name, numbers, colorName, symbol, size) => {
    const x = numbers.filter(findBranch);
    const overrides = { name, text: x.map(formatVersion), marker: { color: getColor(colorName), symbol, size }, showlegend: true };
    return buildMarkerTrace(x, x.map((n) => findBranch(n).lane), colorName, symbol, overrides);
  };
  renderChart("lineage", [
    ...lines.map((line) => ({ ...line, showlegend: false })),
    buildNodeTrace("past champion", getColumn(turns, "version"), "green", "circle", 6),
    buildNodeTrace("challenger", getColumn(challengers, "version"), "blue", "circle-open", 10),
    buildNodeTrace("champion", [champion], "amber", "star", 15),
  ], {
    height: Math.max(180, 70 + 18 * lanes.length), showlegend: true, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { tickprefix: "v", tickformat: "d", dtick: branches.at(-1)?.last - branches[0]?.first < 10 ? 1 : undefined },
    yaxis: {
      range: [lanes.length - 0.4, -0.6], showgrid: false,
      tickvals: [...lanes.keys()], ticktext: lanes.map((lane) => `${escapeHtml(lane.line)} `),
    },
  }, "No version has been trained yet.");
}

function showDrift({ status }) {
  const features = Object.entries(status.drift).map(([name, [distance, limit]]) => ({ name, distance, limit }))
    .sort((a, b) => a.distance - a.limit - (b.distance - b.limit)).slice(-12);
  const y = [...features.keys()];
  const color = features.map((f) => getColor(f.distance > f.limit ? "red" : "blue"));
  const tick = { symbol: "line-ns", size: 13, line: { color: getColor("text"), width: 2 } };
  renderChart("drift", [
    { type: "bar", orientation: "h", x: getColumn(features, "distance"), y, marker: { color }, width: 0.55, hoverinfo: "x" },
    { mode: "markers", x: getColumn(features, "limit"), y, marker: tick, hoverinfo: "x" },
  ], {
    height: Math.min(50 + 32 * y.length, 290), xaxis: { showgrid: true, rangemode: "tozero" },
    yaxis: { showgrid: false, tickvals: y, ticktext: features.map((f) => `${escapeHtml(f.name.slice(0, 28))} `) },
  }, "Drift appears once enough rows have shown what is usual.");
}

function showCosts(model) {
  const areaStyle = { fill: "tozeroy", fillcolor: `${getColor("blue")}22` };
  if (model.lag != null) page.lags = [...page.lags.slice(-900), [formatTimestamp(model.now), model.lag]];
  const [times, lags] = [getColumn(page.lags, 0), getColumn(page.lags, 1)];
  const lagAxes = { xaxis: { tickformat: "%H:%M:%S", nticks: 4 }, yaxis: { range: [0, 1.1 * Math.max(...lags, 10)] } };
  renderChart("lag", [buildLineTrace(times, lags, areaStyle)], lagAxes, "No controller has reported yet.");
  const { x, y } = getTimeSeries(model, "loader_wait");
  const waitAxes = { xaxis: { nticks: 4 }, yaxis: { tickformat: ".0%", range: [0, Math.max(...y, 0.1)] } };
  renderChart("wait", [buildLineTrace(x, y, areaStyle)], waitAxes, "No worker has reported yet.");
  const spend = Object.entries(model.spend).toReversed().flatMap(([month, kinds]) =>
    Object.entries(kinds).map(([kind, used]) => [
      createElement("span", {}, month, createElement("br"), createMutedText(kind)), ...[used.trained, used.lost, used.idle].map(formatDuration),
    ]));
  renderTable("spend", ["Month", "Trained", "Lost", "Idle"], spend, "Nothing has been spent.");
}

function showSection(section, name = "") {
  for (const id of ["login", "fleet", "model"]) $(id).hidden = id !== section;
  $("name").textContent = name;
  if (section !== "model") renderChildren("state");
}

async function fetchData(name) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`dashboard/models${name && "/"}${encodeURIComponent(name)}`, { headers });
  const content = await response.json();
  if (!response.ok) throw Object.assign(new Error(content.error), { status: response.status });
  return content;
}

async function refresh() {
  const requestId = ++page.requestId;
  const name = location.hash.slice(2);
  clearTimeout(page.timer);
  let errorMessage = "";
  try {
    const content = await fetchData(name);
    if (requestId !== page.requestId) return;
    if (!location.hash && content.models.length === 1) return location.replace(`#/${content.models[0].name}`);
    showSection(name ? "model" : "fleet", name);
    (name ? showModel : showFleet)(content);
  } catch (error) {
    if (requestId !== page.requestId) return;
    errorMessage = `Not updating: ${error.message}`;
    if (error.status === 401) {
      showSection("login");
      errorMessage = sessionStorage.getItem("token") ? "That token was refused." : "";
    }
  }
  Object.assign($("connection"), { textContent: errorMessage || ($("login").hidden ? "live" : ""), className: errorMessage && "lost" });
  if ($("login").hidden && !document.hidden) page.timer = setTimeout(refresh, REFRESH_INTERVAL_MS);
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim());
  $("login").reset();
  refresh();
};
window.onhashchange = () => ((page.lags = []), refresh());
document.onvisibilitychange = refresh;
refresh();
