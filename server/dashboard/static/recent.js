// The latest requests: where each prompt came from, and where and why it left the cache.

import { byId, element } from "./dom.js";
import { duration } from "./format.js";
import { promptSources } from "./sources.js";

const REASONS = {
  never_seen: "Never seen before",
  new_suffix: "New from there on",
  diverged: "Differs from an earlier prompt",
  other_settings: "Stored under other weights or settings",
  evicted: "Evicted",
  no_snapshot: "No snapshot of the recurrent state",
  damaged: "The stored page was damaged",
  cheaper_to_recompute: "Faster to compute than to load",
  unavailable: "A tier was failing or too slow",
};

export function showRecent(requests) {
  byId("recent").hidden = !requests.length;
  byId("recent").querySelector("tbody").replaceChildren(...requests.toReversed().map(row));
}

function row(request) {
  const { cache_miss_reason: reason, cache_miss_token: token } = request;
  const cells = [
    new Date(1000 * request.time).toLocaleTimeString(),
    promptSources(request.prompt_tokens, request.cached_tokens_by_tier),
    reason ? `token ${token}` : "–",
    reason ? (REASONS[reason] ?? reason) : "Nothing more could be reused",
    duration(request.first_token_seconds),
  ];
  return element("tr", "", ...cells.map((content) => element("td", "", content)));
}
