// What a program does with E2B's TypeScript SDK. test_clients.py runs this.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { FileNotFoundError, Sandbox, SandboxNotFoundError, Template, TimeoutError } from "e2b";

const out = async (sandbox, command) => (await sandbox.commands.run(command)).stdout.trim();
const text = async (url, headers) => (await fetch(url, { headers })).text();
async function eventually(condition) {
  while (!(await condition())) await sleep(100);
}

writeFileSync("index.html", "served");
const logs = [];
const recipe = Template({ fileContextPath: process.cwd() })
  .fromTemplate("base")
  .copy("index.html", "/home/user/site/index.html")
  .runCmd("echo built >/home/user/proof");
await Template.build(recipe, "from-typescript", { onBuildLogs: (entry) => logs.push(entry.message) });
assert.ok(await Template.exists("from-typescript"));
assert.match(logs.join("\n"), /echo built/);

const sandbox = await Sandbox.create("from-typescript", {
  metadata: { client: "type script" },
  envs: { WORD: "typed" },
  network: { allowPublicTraffic: false },
});
const listed = await Sandbox.list({ query: { metadata: { client: "type script" } } }).nextItems();
assert.deepEqual(listed.map((info) => info.sandboxId), [sandbox.sandboxId]);
await sandbox.setTimeout(1_200_000);
assert.ok((await sandbox.getInfo()).endAt > listed[0].endAt);

assert.equal(await out(sandbox, "echo $WORD $(<proof)"), "typed built");
await assert.rejects(sandbox.commands.run("echo no >&2; exit 3"), { exitCode: 3, stderr: "no\n" });
await assert.rejects(sandbox.commands.run("sleep 100", { timeoutMs: 500 }), TimeoutError);
const reader = await sandbox.commands.run("cat", { background: true, stdin: true });
await reader.sendStdin("line");
await reader.closeStdin();
assert.equal((await reader.wait()).stdout, "line");

const events = [];
await sandbox.files.makeDir("work/deep");
const watch = await sandbox.files.watchDir("work", (event) => events.push(event), { recursive: true });
const bytes = Uint8Array.from({ length: 300_000 }, (_, at) => at % 251);
await sandbox.files.write([{ path: "work/deep/é", data: bytes.buffer }, { path: "work/b", data: "b" }]);
await eventually(() => events.some((event) => event.name === "deep/é" && event.type === "create"));
await watch.stop();
assert.deepEqual(await sandbox.files.read("work/deep/é", { format: "bytes" }), bytes);
await sandbox.files.write("work/c", new Blob(["zipped"]).stream(), { gzip: true });
await sandbox.files.rename("work/c", "work/d");
assert.equal(await text(await sandbox.downloadUrl("work/d", { useSignatureExpiration: 600 })), "zipped");
assert.deepEqual((await sandbox.files.list("work")).map((entry) => entry.name), ["b", "d", "deep"]);
await sandbox.files.remove("work");
await assert.rejects(sandbox.files.read("work/b"), FileNotFoundError);

let screen = "";
const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData: (data) => (screen += Buffer.from(data)) });
await sandbox.pty.resize(terminal.pid, { cols: 100, rows: 30 });
await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(screen, /30 100/);

const site = (of) => text(`https://${of.getHost(8000)}`, { "e2b-traffic-access-token": of.trafficAccessToken });
const server = await sandbox.commands.run("exec python3 -m http.server -d site 8000", { background: true, timeoutMs: 0 });
await eventually(async () => (await site(sandbox)) === "served");
assert.equal((await fetch(`https://${sandbox.getHost(8000)}`)).status, 403);
await eventually(async () => (await sandbox.getMetrics())[0]?.memTotal > 0);
await server.disconnect();

const [child] = await sandbox.fork();
assert.equal(await site(child), "served");
const { snapshotId } = await sandbox.createSnapshot();
const copy = await Sandbox.create(snapshotId);
assert.ok((await copy.commands.list()).some((process) => process.pid === server.pid));
assert.ok(await sandbox.pause());
assert.equal(await sandbox.isRunning(), false);
assert.equal(await site(await Sandbox.connect(sandbox.sandboxId)), "served");

const attached = await sandbox.commands.connect(server.pid);
const cutOff = assert.rejects(attached.wait(), TimeoutError);
await Promise.all([sandbox, child, copy].map((each) => each.kill()));
await cutOff;
assert.ok(await Sandbox.deleteSnapshot(snapshotId));
await assert.rejects(Sandbox.connect(sandbox.sandboxId), SandboxNotFoundError);
