// Signs in, shows the page that the address names, and keeps it fresh.

import { Refused, keys } from "./api.js";
import { build, builds, run, runs, sandboxes } from "./lists.js";
import { overview } from "./overview.js";
import { card, empty, h, keyForm, to } from "./parts.js";
import { sandbox } from "./timeline.js";
import { trees } from "./tree.js";

const REFRESH_MS = 5000;
const PAGES = new Map(Object.entries({ overview, sandboxes, sandbox, trees, runs, run, builds, build }));
const TABS = { Overview: ["overview"], Sandboxes: ["sandboxes", "sandbox"], "Fork trees": ["trees"], Runs: ["runs", "run"], Builds: ["builds", "build"] };
const [main, nav, problem, signOut] = ["main", "nav", "#problem", "#sign-out"].map((each) => document.querySelector(each));

let latest = 0;
let timer = null;

function takeKeysFromLink() {
  const given = new URLSearchParams(location.hash.slice(1));
  if (!given.has("key")) return;
  for (const name of ["key", "admin"]) if (given.has(name)) keys.set(name, given.get(name));
  history.replaceState(null, "", "#/");
}

function currentRoute() {
  const [path, query] = location.hash.slice(2).split("?");
  const [page, name] = path.split("/");
  const parts = { name: name && decodeURIComponent(name), query: Object.fromEntries(new URLSearchParams(query)) };
  return { page: PAGES.has(page) ? page : "overview", ...parts, refresh: show };
}

function signIn() {
  const onKey = (key) => {
    keys.set("key", key);
    show();
  };
  return card("Sign in", empty("Give your team's API key, or open the link from", "ramet dashboard"), keyForm("API key", onKey));
}

const isInUse = () => main.querySelector("input:focus") !== null || !getSelection().isCollapsed;

async function show({ isRefresh = false } = {}) {
  clearTimeout(timer);
  const turn = ++latest;
  let [content, page, message] = [null, null, ""];
  takeKeysFromLink();
  try {
    const route = currentRoute();
    page = route.page;
    if (!keys.get("key")) content = signIn();
    else if (!(isRefresh && (document.hidden || isInUse()))) content = await PAGES.get(page)(route);
  } catch (error) {
    if (turn !== latest) return;
    message = error instanceof Refused ? error.message : `Ramet does not answer, so this may be out of date. ${error.message}`;
    if (error.status === 401) keys.forget("key");
    content = keys.get("key") ? !isRefresh && [] : signIn();
  }
  if (turn !== latest) return;
  const isIn = Boolean(keys.get("key"));
  const tab = ([title, pages]) => h("a", { href: to(pages[0]), "aria-current": pages.includes(page) && "page" }, title);
  if (!isRefresh || !isIn) nav.replaceChildren(...(isIn ? Object.entries(TABS).map(tab) : []));
  if (content && !(isRefresh && isIn && isInUse())) main.replaceChildren(h("div", { "data-page": isIn && page }, content));
  Object.assign(problem, { textContent: message, hidden: !message });
  signOut.hidden = !isIn;
  if (isIn) timer = setTimeout(() => show({ isRefresh: true }), REFRESH_MS);
}

signOut.addEventListener("click", () => {
  ["key", "admin"].forEach(keys.forget);
  show();
});
addEventListener("hashchange", () => show());
show();
