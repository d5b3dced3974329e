// The tiers, and what they have saved.

import { byId, element, fill, fromTemplate } from "./dom.js";
import { bytes, count, duration, percent } from "./format.js";

const TIERS = ["device", "host", "disk"];

export const reusedTokens = (stats) =>
  Object.values(stats.cached_tokens_by_tier).reduce((sum, tokens) => sum + tokens, 0);

const cards = TIERS.map((name) => {
  const card = fromTemplate("tier");
  card.classList.add(name);
  card.querySelector("h2").textContent = name;
  return card;
});
byId("tiers").prepend(...cards);

export function showTiers(stats) {
  TIERS.forEach((name, index) => showTier(cards[index], name, stats));
  showRemote(stats);
  showPeer(stats);
  showGroups(stats.cache_groups);
  const reused = reusedTokens(stats);
  // Savings have no price until the server has timed a prefill.
  const priced = stats.saved_prefill_seconds || !reused;
  byId("saved").textContent = duration(priced ? stats.saved_prefill_seconds : NaN);
  byId("reused").textContent = count(reused);
  byId("generated").textContent = count(stats.generated_tokens);
}

// A shared store's size is not known, so its card gives this server's traffic with it.
function showRemote({ remote, cached_tokens_by_tier, page_tokens, page_bytes }) {
  const card = byId("remote");
  card.hidden = !remote;
  if (!remote) return;
  card.classList.toggle("failing", remote.failing);
  fill(card, {
    size: `${remote.failing ? "failing · " : ""}${bytes(remote.loaded_pages * page_bytes)} read`,
    written: count(remote.stored_pages * page_tokens),
    reused: count(cached_tokens_by_tier.remote),
    skipped: count(remote.skipped_pages * page_tokens),
  });
}

function showPeer({ peer, cached_tokens_by_tier, page_tokens, page_bytes }) {
  byId("peer").hidden = !peer;
  if (!peer) return;
  fill(byId("peer"), {
    size: `${bytes(peer.loaded_pages * page_bytes)} read from other replicas`,
    lent: count(peer.lent_pages * page_tokens),
    reused: count(cached_tokens_by_tier.peer),
    faults: count(peer.faults),
  });
}

// A model with only full attention has one group, which the device's card already describes.
function showGroups(groups) {
  const rows = Object.entries(groups).map(([name, { held_bytes, recomputed_tokens }]) => {
    const cells = [name.replaceAll("_", " "), bytes(held_bytes), count(recomputed_tokens)];
    return element("tr", "", ...cells.map((text) => element("td", "", text)));
  });
  byId("groups").hidden = rows.length < 2;
  byId("groups").querySelector("tbody").replaceChildren(...rows);
}

function showTier(card, name, stats) {
  const tier = stats[name] ?? {};
  const capacity = tier.capacity_bytes ?? tier.capacity_pages * stats.page_bytes;
  const used = tier.used_bytes ?? tier.cached_pages * stats.page_bytes;
  const size = `${tier.failing ? "failing · " : ""}${bytes(used)} of ${bytes(capacity)}`;
  card.classList.toggle("off", !capacity);
  card.classList.toggle("failing", Boolean(tier.failing));
  card.querySelector(".meter i").style.width = `${capacity ? (100 * used) / capacity : 0}%`;
  fill(card, {
    size: capacity ? size : "",
    share: capacity ? percent(used / capacity) : "Off",
    held: count(tier.cached_pages * stats.page_tokens),
    reused: count(stats.cached_tokens_by_tier[name]),
    evicted: count(tier.evicted_pages * stats.page_tokens),
  });
}
