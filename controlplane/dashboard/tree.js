// The fork tree. A branch is fetched when it is opened, so its size does not matter.

import { get, own, page } from "./api.js";
import { card, count, empty, h, labels, meter, number, pager, runLink, sandboxLink, span, state } from "./parts.js";

const LIMIT = 50;
// Rows that are opened unasked.
const BUDGET = 120;
// What the user has opened or closed, and how many pages of it. It lasts through a refresh.
const chosen = new Map();

async function childrenOf(parent, pages) {
  const found = { items: [], next: null };
  do {
    const { items, next } = await page(own("sandboxes"), { parent, order: "asc", limit: LIMIT, nextToken: found.next });
    Object.assign(found, { items: [...found.items, ...items], next });
  } while (found.next && --pages > 0);
  return found;
}

// Level by level, so that the budget goes to what is nearest the top.
async function grow(roots) {
  let [level, left] = [roots, BUDGET];
  while (level.length) {
    const opened = level.filter((node) => {
      const isWanted = node.children > 0 && node.reward === null && left > 0;
      node.pages = chosen.get(node.sandbox_id) ?? Number(isWanted);
      left -= node.pages && Math.min(node.children, LIMIT);
      return node.pages > 0;
    });
    await Promise.all(opened.map(async (node) => (node.below = await childrenOf(node.sandbox_id, node.pages))));
    level = opened.flatMap((node) => node.below.items);
  }
}

const flat = (nodes) => nodes.flatMap((node) => [node, ...flat(node.below?.items ?? [])]);

function draw(nodes, refresh) {
  const rewards = flat(nodes).flatMap((node) => [node.reward, node.children_reward]).filter((each) => each !== null);
  const [low, high] = [Math.min(0, ...rewards), Math.max(1, ...rewards)];
  const reward = (value, words) => [meter((value - low) / (high - low)), words, number(value)];
  const choose = (node, pages) => () => {
    chosen.set(node.sandbox_id, pages);
    refresh();
  };

  function branch(node) {
    const about = { class: "toggle", "aria-expanded": String(node.pages > 0), "aria-label": `Children of ${node.sandbox_id}` };
    const row = h(
      "div",
      { class: "node" },
      node.children ? h("button", { ...about, click: choose(node, Number(!node.pages)) }, node.pages ? "\u25be" : "\u25b8") : h("span", { class: "toggle" }),
      sandboxLink(node.sandbox_id),
      state(node.state),
      h("span", { class: "soft" }, node.origin === "group" ? `group of ${count(node.children)}` : `${node.origin}, ran ${span(node.seconds * 1000)}`),
      h("span", { class: "labels" }, nodes.includes(node) && [runLink(node.run), " "], labels(node.labels)),
      h("span", { class: "reward" }, node.reward !== null ? reward(node.reward, "") : node.children_reward !== null && reward(node.children_reward, "mean ")),
    );
    const more = node.below?.next && h("li", {}, h("button", { click: choose(node, node.pages + 1) }, `More of its ${count(node.children)}`));
    return h("li", {}, row, node.below && h("ul", { class: "tree" }, node.below.items.map(branch), more));
  }

  return h("ul", { class: "tree" }, nodes.map(branch));
}

export async function trees(route) {
  const { items, next } = route.name
    ? { items: [await get(own("sandboxes", route.name))] }
    : await page(own("sandboxes"), { parent: "", limit: 25, nextToken: route.query.from });
  await grow(items);
  const content = items.length ? draw(items, route.refresh) : empty("There is no sandbox yet. Forks and their rewards will be shown here.");
  return card("Fork trees, with rewards", content, pager(route, next));
}
