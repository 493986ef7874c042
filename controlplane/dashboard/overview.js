// The first page: what the team uses, the hosts, and how long things take.

import { Refused, get, keys, own } from "./api.js";
import { card, count, empty, h, keyForm, meter, number, size, state, table, tiles } from "./parts.js";
import { plot } from "./plots.js";

const MOST_HOSTS = 200;
const TITLES = { created: "Create", forked: "Fork", resumed: "Resume", paused: "Pause", snapshot_taken: "Snapshot", command: "Command" };

const usedMb = (host) => host.memory_mb - Math.max(0, host.spare_mb);
const known = (cell) => (host) => (host.memory_mb ? cell(host) : "");
const COLUMNS = {
  Host: (host) => host.id,
  State: (host) => state(host.answers ? host.state : "silent"),
  Sandboxes: (host) => count(host.sandboxes),
  Promised: known((host) => [meter(host.booked_mb / host.promisable_mb), `${size(host.booked_mb)} of ${size(host.promisable_mb)}`]),
  "Used or reserved": known((host) => [meter(usedMb(host) / host.memory_mb), `${size(usedMb(host))} of ${size(host.memory_mb)}`]),
  "Promised / used": known((host) => `${number(host.booked_mb / usedMb(host))}\u00d7`),
  "Busy CPUs": known((host) => [meter(1 - host.idle_cpus / host.cpu_count), `${(host.cpu_count - host.idle_cpus).toFixed(1)} of ${host.cpu_count}`]),
};

async function hosts(refresh) {
  let refusal = null;
  if (keys.get("admin")) {
    try {
      const all = await get("/admin/v1/hosts", {}, "admin");
      all.sort((a, b) => a.answers - b.answers || b.sandboxes - a.sandboxes);
      const rest = all.length > MOST_HOSTS && empty(`These are the fullest of ${count(all.length)}. For all:`, "ramet hosts ls");
      return [table(COLUMNS, all.slice(0, MOST_HOSTS), empty("No host has joined yet.")), rest];
    } catch (error) {
      if (!(error instanceof Refused && error.status === 401)) throw error;
      refusal = h("p", { class: "bad" }, error.message);
    }
  }
  const onKey = (key) => {
    keys.set("admin", key);
    refresh();
  };
  return [refusal, empty("Hosts serve all teams, so they need the admin key, or the link from", "ramet dashboard --admin"), keyForm("Admin key", onKey)];
}

export async function overview({ refresh }) {
  const [{ team, usage, latencies }, fleet] = await Promise.all([get(own("overview")), hosts(refresh)]);
  return [
    tiles({
      Team: team,
      "Running sandboxes": count(usage.sandboxes),
      "Their memory": size(usage.memory_mb),
      "Their CPUs": count(usage.cpu_count),
      "Paused, and snapshots": count(usage.snapshots),
    }),
    card("Hosts", fleet),
    card("Latency", h("div", { class: "plots" }, Object.entries(TITLES).map(([kind, title]) => plot(title, latencies[kind])))),
  ];
}
