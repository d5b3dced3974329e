// A bar and its legend, of the tiers that a prompt came from.

import { element } from "./dom.js";

export function promptSources(promptTokens, byTier) {
  const computed = Object.values(byTier).reduce((rest, tokens) => rest - tokens, promptTokens);
  const split = element("div", "split");
  const sources = element("div", "sources");
  for (const [source, tokens] of Object.entries({ ...byTier, computed })) {
    if (!tokens) continue;
    split.appendChild(element("i", source)).style.flexGrow = tokens;
    const label = source === "computed" ? source : `from ${source}`;
    sources.append(element("span", `dot ${source}`, `${tokens} ${label}`));
  }
  return element("div", "", split, sources);
}
