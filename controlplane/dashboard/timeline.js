// One sandbox: where it came from, and all that it did.

import { get, own } from "./api.js";
import { card, clock, empty, h, labels, meter, number, pager, runLink, sandboxLink, size, span, state, table, tiles, to } from "./parts.js";

const LIMIT = 200;
const NEAREST_ANCESTORS = 5;
const OUTPUTS = ["stdout", "stderr"];
const UNSHOWN = [...OUTPUTS, "stdout_bytes", "stderr_bytes", "argv"];
const opened = new Set();

function command(argv) {
  return argv.length === 4 && argv[1] === "-l" && argv[2] === "-c" ? argv[3] : argv.join(" ");
}

function details({ id, kind, detail }) {
  const facts = Object.entries(detail)
    .filter(([name, value]) => !UNSHOWN.includes(name) && value !== null)
    .map(([name, value]) => `${name}=${typeof value === "object" ? JSON.stringify(value) : value}`);
  const hasFailed = Boolean(detail.error || detail.exit_code || detail.signal) || kind === "connection_denied";
  const line = [detail.argv && [h("code", {}, command(detail.argv)), " "], h("span", { class: hasFailed ? "bad" : "soft" }, facts.join(" "))];
  const outputs = OUTPUTS.filter((name) => detail[name]).map((name) => h("pre", { title: name }, detail[name]));
  const toggle = ({ target }) => (target.open ? opened.add(id) : opened.delete(id));
  return outputs.length ? h("details", { open: opened.has(id) && "", toggle }, h("summary", {}, line), outputs) : line;
}

export async function sandbox(route) {
  const [line, { events, cursor, has_more }] = await Promise.all([
    get(own("sandboxes", route.name, "lineage")),
    get(own("events"), { sandbox: route.name, order: "desc", limit: LIMIT, cursor: route.query.from }),
  ]);
  const node = line.at(-1);
  // Hosts' events are copied a moment after the control plane has written its own.
  events.sort((a, b) => new Date(a.at) - new Date(b.at) || a.id - b.id);
  const longest = Math.max(...events.map((event) => event.duration_ms ?? 0));
  const columns = {
    Time: (event) => h("time", { title: event.at }, clock(event.at)),
    Event: (event) => event.kind.replaceAll("_", " "),
    Took: (event) => event.duration_ms !== null && [meter(event.duration_ms / longest), span(event.duration_ms)],
    Detail: details,
  };
  const ancestors = line.slice(-1 - NEAREST_ANCESTORS, -1).map((each) => [sandboxLink(each.sandbox_id), " \u203a "]);
  return [
    h("p", { class: "soft" }, ancestors, h("span", { class: "id" }, node.sandbox_id), " \u00b7 ", h("a", { href: to("trees", line[0].sandbox_id) }, "its tree")),
    h("h1", {}, node.sandbox_id, " ", state(node.state), " ", labels(node.labels)),
    tiles({
      Reward: number(node.reward) || "none",
      Run: runLink(node.run) || "none",
      Host: node.host_id,
      Size: `${node.cpu_count} CPU, ${size(node.memory_mb)}`,
      Ran: span(node.seconds * 1000),
    }),
    card(has_more ? `Timeline: ${LIMIT} events, with earlier ones on the next page` : "Timeline", table(columns, events, empty("Its events are past their retention.")), pager(route, has_more && cursor)),
  ];
}
