// The chat box. Below each reply is where its prompt came from.

import { events } from "./api.js";
import { byId, element } from "./dom.js";
import { duration } from "./format.js";
import { promptSources } from "./sources.js";

const [log, prompt, button] = ["messages", "prompt", "send"].map(byId);

let history = [];
let underWay = null;

byId("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  if (underWay) underWay.abort();
  else send();
});

prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!underWay) send();
});

byId("new-chat").addEventListener("click", () => {
  underWay?.abort();
  history = [];
  log.replaceChildren();
});

async function send() {
  if (!prompt.value.trim()) return;
  const turns = history; // a new chat may replace it while the reply is under way
  const question = { role: "user", content: prompt.value };
  const text = element("p", "text");
  const reply = element("div", "assistant", element("p", "reasoning"), text);
  log.append(element("p", "user", question.content), reply);
  log.scrollTop = log.scrollHeight;
  [prompt.value, button.textContent, underWay] = ["", "Stop", new AbortController()];
  try {
    await stream([...turns, question], reply, underWay.signal);
  } catch (error) {
    if (!underWay.signal.aborted) grow(reply, element("p", "error", error.message));
  }
  if (text.textContent) turns.push(question, { role: "assistant", content: text.textContent });
  [button.textContent, underWay] = ["Send", null];
}

async function stream(messages, reply, signal) {
  const [reasoning, text] = reply.children;
  const body = { messages, stream: true, stream_options: { continuous_usage_stats: true } };
  const started = performance.now();
  let explained = false;
  for await (const { choices, usage } of events("v1/chat/completions", body, signal)) {
    const delta = choices[0]?.delta ?? {};
    if (delta.reasoning_content) grow(reasoning, delta.reasoning_content);
    if (delta.content) grow(text, delta.content);
    if (usage && !explained) grow(reply, origin(usage, (performance.now() - started) / 1000));
    explained ||= Boolean(usage);
  }
}

/** Append, and follow the end of the log unless the reader has scrolled away from it. */
function grow(parent, ...children) {
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
  parent.append(...children);
  if (following) log.scrollTop = log.scrollHeight;
}

function origin({ prompt_tokens, prompt_tokens_details: details }, wait) {
  const shown = promptSources(prompt_tokens, details.cached_tokens_by_tier);
  shown.lastChild.append(element("span", "", `first token in ${duration(wait)}`));
  return shown;
}
