"use strict";
// Everything from the server enters the page as text, never as markup.
const ROWS = 8;
const byId = (id) => document.getElementById(id);
const sum = (seconds, field) => seconds.reduce((total, each) => total + each[field], 0);
const most = (seconds, field) => Math.max(...seconds.map((each) => each[field]));
const count = (number) => Math.round(number).toLocaleString("en");
const percent = (share) => `${Math.floor(share * 100)}%`;
const duration = (s) => (s < 1 ? `${Math.round(s * 1000)} ms` : `${s.toFixed(1)} s`);

function say(id, text, style = "") {
  Object.assign(byId(id), { textContent: text, className: style });
}

function element(tag, style, ...children) {
  const made = Object.assign(document.createElement(tag), { className: style });
  made.append(...children);
  return made;
}

function fill(id, rows, whenEmpty) {
  const cells = (row) => row.map((cell) => element("td", "", ...[cell].flat()));
  const shown = rows.length ? rows : [[whenEmpty]];
  byId(id).replaceChildren(...shown.map((row) => element("tr", "", ...cells(row))));
}

function chart(id, values, limit = Infinity) {
  const top = Math.max(...values) || 1;
  const bars = values.map((value, x) => {
    const bar = document.createElementNS(byId(id).namespaceURI, "rect");
    const height = (40 * value) / top;
    const shape = { x, y: 40 - height, width: 0.8, height, class: value > limit ? "bad" : "" };
    for (const [name, setting] of Object.entries(shape)) bar.setAttribute(name, setting);
    return bar;
  });
  byId(id).replaceChildren(...bars);
}

function showLatency(id, seconds, field, samples, target) {
  const minute = seconds.slice(-60);
  const seen = sum(minute, samples);
  say(id, seen ? duration(sum(minute, `${field}_sum_s`) / seen) : "none");
  const worst = seen ? `mean; worst ${duration(most(minute, `${field}_max_s`))}, ` : "";
  say(`${id}-note`, `${worst}target ${duration(target)}`);
  chart(`${id}-chart`, seconds.map((each) => each[`${field}_max_s`]), target);
}

function workerRow(worker, namesModel) {
  const share = worker.kv_blocks_used / worker.kv_blocks_total;
  const routes = new Set(Object.values(worker.transports).map((route) => route.split(" ")[0]));
  return [
    namesModel ? `${worker.id} (${worker.model})` : worker.id,
    element("span", worker.state, worker.state, worker.leaving ? ", leaving" : ""),
    count(worker.running),
    count(worker.waiting),
    [Object.assign(element("progress", ""), { value: share }), percent(share)],
    [...routes].join(", "),
    `${worker.weights}, ${worker.kv_dtype} KV`,
    worker.fingerprint,
  ];
}

function moveRow(move) {
  return [
    new Date(move.time * 1000).toLocaleTimeString("en-GB"),
    Object.assign(element("span", move.kind, move.kind), { title: move.request }),
    move.destination ? `${move.source ?? ""} → ${move.destination}` : `${move.source} was lost`,
    `${count(move.tokens)} tokens`,
  ];
}

function show({ model, seconds, targets, totals, workers, ...report }) {
  const minute = seconds.slice(-60);
  const judged = sum(minute, "judged");
  const share = sum(minute, "met") / judged;
  say("model", model);
  say("met", judged ? percent(share) : "none", judged ? (share >= 0.95 ? "good" : "bad") : "");
  say("judged", `of ${count(judged)} requests that ended`);
  say("load", `${count(report.running)} running now, ${count(report.waiting)} waiting`);
  showLatency("first", seconds, "first_token", "first_tokens", targets.first_token_s);
  showLatency("gap", seconds, "gap", "gaps", targets.token_gap_s);
  say("tokens", count(sum(seconds.slice(-5), "tokens") / 5));
  const cached = percent(totals.cached_prompt_tokens / (totals.prompt_tokens || 1));
  say("tokens-note", `${cached} of prompt tokens were cached`);
  chart("tokens-chart", seconds.map((each) => each.tokens));
  workers.sort((a, b) => a.model.localeCompare(b.model) || b.role.localeCompare(a.role) || a.id.localeCompare(b.id));
  fill("workers", workers.map((each) => workerRow(each, each.model !== model)), "No worker is connected.");
  say("handoffs-title", `Handoffs: ${count(totals.handoffs)}`);
  fill("handoffs", report.handoffs.slice(0, ROWS).map(moveRow), "None yet.");
  say("others-title", `Migrations: ${count(totals.migrations)}, failovers: ${count(totals.failovers)}`);
  fill("others", report.other_moves.slice(0, ROWS).map(moveRow), "None yet.");
  say("connection", `router ${report.state}`, report.state);
}

async function refresh() {
  const token = sessionStorage.getItem("token");
  // A header holds bytes, so a token beyond ASCII goes as its UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(token ?? ""));
  const headers = token ? { Authorization: `Bearer ${bytes}` } : {};
  try {
    const reply = await fetch("activity", { headers, signal: AbortSignal.timeout(5000) });
    const refused = reply.status === 401;
    if (refused) say("connection", token ? "that token is wrong" : "", "bad");
    else show(await reply.json());
    byId("login").hidden = !refused;
    Object.assign(byId("status"), { hidden: refused, className: "" });
  } catch {
    say("connection", "the router does not answer", "bad");
    byId("status").className = "stale";
  }
}

async function keepRefreshing() {
  if (!document.hidden) await refresh();
  setTimeout(keepRefreshing, 1000);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  refresh();
});
keepRefreshing();
