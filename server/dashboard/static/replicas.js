// A row for each replica, if the server has any.

import { byId, element } from "./dom.js";
import { count, percent } from "./format.js";
import { reusedTokens } from "./tiers.js";

export function showReplicas(replicas) {
  byId("replicas").hidden = !replicas;
  byId("replicas").querySelector("tbody").replaceChildren(...(replicas ?? []).map(row));
}

function row({ replica, machine, role, state, core_restarts, stats }) {
  const cell = (text, className = "") => element("td", className, text);
  const figures = [
    count(stats?.running),
    count(stats?.queued),
    percent(stats?.device.cached_pages / stats?.device.capacity_pages),
    percent(stats ? reusedTokens(stats) / stats.prompt_tokens : NaN),
    count(stats?.peer?.loaded_pages * stats?.page_tokens),
    count(stats?.generated_tokens),
    count(core_restarts),
  ];
  const status = cell(state.replace("_", " "), state === "serving" ? "dot device" : "dot");
  const names = [replica, machine, role].map((text) => cell(text));
  return element("tr", "", ...names, status, ...figures.map((text) => cell(text)));
}
