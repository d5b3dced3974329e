// Polling /stats while the page can be seen, and asking for the key when the server wants one.

import { Refusal, get, hasKey, setKey } from "./api.js";
import { showCharts } from "./charts.js";
import "./chat.js";
import { byId } from "./dom.js";
import { showRecent } from "./recent.js";
import { showReplicas } from "./replicas.js";
import { showTiers } from "./tiers.js";

const POLL_MS = 1000;

const next = (target, type) =>
  new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));

function showStatus(text, healthy = false) {
  Object.assign(byId("status"), { textContent: text, className: healthy ? "device" : "" });
}

async function askForKey() {
  const [form, key] = ["unlock", "key"].map(byId);
  showStatus(hasKey() ? "That key was refused" : "Locked");
  form.hidden = false;
  key.focus();
  (await next(form, "submit")).preventDefault();
  setKey(key.value);
  form.reset();
  form.hidden = true;
}

async function poll() {
  byId("model").textContent ||= (await get("v1/models")).data[0].id;
  const stats = await get("stats");
  showStatus(`${stats.running} running · ${stats.queued} queued`, true);
  showTiers(stats);
  showReplicas(stats.replicas);
  showCharts(stats);
  showRecent(stats.recent_requests);
}

for (;;) {
  if (document.hidden) await next(document, "visibilitychange");
  try {
    await poll();
  } catch (error) {
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    showStatus(error instanceof Refusal ? error.message : "No answer from the server");
  }
  // On the second, so that each poll lands in a bar of its own.
  await new Promise((resolve) => setTimeout(resolve, POLL_MS - (performance.now() % POLL_MS)));
}
