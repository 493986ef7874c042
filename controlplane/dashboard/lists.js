// The lists of sandboxes, runs and builds, each a page at a time.

import { get, own, page } from "./api.js";
import { ago, card, count, empty, h, labels, number, pager, runLink, sandboxLink, size, span, state, table, tiles, to } from "./parts.js";

const LIMIT = 100;
const hours = (seconds) => number(seconds / 3600);

const SANDBOXES = {
  Sandbox: (node) => sandboxLink(node.sandbox_id),
  State: (node) => state(node.state),
  Origin: (node) => node.origin,
  Run: (node) => runLink(node.run),
  Host: (node) => node.host_id,
  Size: (node) => `${node.cpu_count} CPU, ${size(node.memory_mb)}`,
  Started: (node) => ago(node.created_at),
  Ran: (node) => span(node.seconds * 1000),
  Reward: (node) => number(node.reward),
  Labels: (node) => labels(node.labels),
};

export async function sandboxes(route) {
  const shown = route.query.state ?? "running";
  const { items, next } = await page(own("sandboxes"), { state: shown, limit: LIMIT, nextToken: route.query.from });
  const tab = (name) => h("a", { href: to("sandboxes", null, { state: name }), "aria-current": name === shown && "page" }, name);
  const input = h("input", { "aria-label": "Sandbox id", placeholder: "Go to a sandbox by its id", required: "" });
  const submit = (event) => {
    event.preventDefault();
    location.hash = to("sandbox", input.value.trim());
  };
  const bar = h("div", { class: "bar" }, h("div", { class: "tabs" }, ["running", "paused", "ended"].map(tab)), h("form", { submit }, input));
  const none = shown === "running" ? empty("No sandbox is running. To start one:", "ramet create") : empty(`No ${shown} sandbox is on record.`);
  return card(null, bar, table(SANDBOXES, items, none), pager(route, next));
}

const running = (run) => `${count(run.usage.running)}${run.max_sandboxes === null ? "" : ` of ${count(run.max_sandboxes)}`}`;
const RUNS = {
  Run: (run) => runLink(run.name),
  State: (run) => state(run.state),
  Running: running,
  Paused: (run) => count(run.usage.paused),
  "In all": (run) => count(run.usage.sandboxes),
  "CPU hours": (run) => hours(run.usage.cpu_seconds),
  "GiB hours": (run) => hours(run.usage.memory_mb_seconds / 1024),
  "Mean reward": (run) => number(run.usage.mean_reward),
  Started: (run) => ago(run.created_at),
  Lease: (run) => run.lease_ends_at && `${run.on_expiry} after ${span(run.lease_s * 1000)} of silence`,
};

export async function runs(route) {
  const { items, next } = await page(own("runs"), { limit: 25, nextToken: route.query.from });
  const none = empty("There is no run yet. A sandbox joins one with", 'metadata={"ramet.run": "NAME"}');
  return card("Runs", table(RUNS, items, none), pager(route, next));
}

export async function run(route) {
  const [found, kept, { items, next }] = await Promise.all([
    get(own("runs", route.name)),
    get(own("runs", route.name, "checkpoints")),
    page(own("sandboxes"), { run: route.name, limit: LIMIT, nextToken: route.query.from }),
  ]);
  const columns = { Checkpoint: (each) => each.name, Sandboxes: (each) => (each.is_complete ? count(each.count) : "unfinished"), Taken: (each) => ago(each.created_at) };
  return [
    h("h1", {}, found.name, " ", state(found.state)),
    tiles(Object.fromEntries(["Running", "Paused", "In all", "CPU hours", "GiB hours", "Mean reward"].map((name) => [name, RUNS[name](found) || "none"]))),
    kept.length > 0 && card("Checkpoints", table(columns, kept.slice(-10).reverse())),
    card("Sandboxes", table(SANDBOXES, items, empty("It has no sandbox on record.")), pager(route, next)),
  ];
}

const BUILDS = {
  Template: (each) => h("a", { href: to("build", each.buildID, { template: each.templateID }) }, each.name ?? each.templateID),
  Tags: (each) => each.tags.join(", "),
  Status: (each) => state(each.status),
  Started: (each) => ago(each.createdAt),
  Took: (each) => each.finishedAt && span(new Date(each.finishedAt) - new Date(each.createdAt)),
  "Image, or error": (each) => (each.error ? h("span", { class: "bad" }, each.error.slice(0, 300)) : each.image),
};

export async function builds(route) {
  const { items, next } = await page(own("builds"), { limit: LIMIT, nextToken: route.query.from });
  return card("Template builds", table(BUILDS, items, empty("Nothing has been built yet. For example:", "ramet templates pull python:3.12")), pager(route, next));
}

export async function build(route) {
  const offset = Number(route.query.from ?? 0);
  const path = `/templates/${encodeURIComponent(route.query.template)}/builds/${encodeURIComponent(route.name)}/status`;
  const { status, reason, logEntries } = await get(path, { logsOffset: offset, limit: LIMIT });
  const log = logEntries.length ? h("pre", {}, logEntries.map((entry) => `${entry.message}\n`)) : empty("Its log has no more lines.");
  return [
    h("h1", {}, `Build ${route.name} `, state(status)),
    card("Log", reason && h("p", { class: "bad" }, reason.message), log, pager(route, logEntries.length === LIMIT && offset + LIMIT)),
  ];
}
