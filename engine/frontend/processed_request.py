"""A request that is ready to run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from engine.frontend.adapter_registry import AdapterLease
from engine.frontend.chat.template import RenderedChat
from engine.protocol.core_request import CoreRequest
from engine.protocol.messages import Submit
from engine.protocol.params import SamplingParams

_STREAM_GAP = 0x9E3779B97F4A7C15  # large and odd, so that nearby seeds share no choice


@dataclass(frozen=True)
class ProcessedRequest:
    prompt: list[int]
    """The token ids that the model sees after any virtual tokens."""
    params: SamplingParams
    """Checked, with the model's defaults and a seed filled in, and `stop` as a list."""
    core_request: CoreRequest
    chat: RenderedChat | None = None
    healed: list[int] | None = None
    """The prompt's last token, if token healing removed it. The reply's first token repeats it."""
    lease: AdapterLease | None = None
    messages: Sequence[Mapping[str, Any]] = ()
    """A chat's messages, as the caller sent them."""
    padding: int = 0
    """Tokens at the prompt's end that are not computed, since a score is read before them."""
    streamed: bool = True
    """If not, tool calls come with the last delta, and their ids can restore all of the reply."""
    running_usage: bool = False
    """Every delta has the `usage` so far, and not only the last."""

    @property
    def virtual_tokens(self) -> int:
        """How many tokens a prompt-tuning adapter puts before the prompt."""
        return self.core_request.adapter.virtual_tokens if self.core_request.adapter else 0

    def unstreamed(self) -> "ProcessedRequest":
        return replace(self, streamed=False)

    def submit(self, request_id: int, choice: int) -> Submit:
        """The message that starts one choice in the core, with a seed of its own."""
        seed = (self.core_request.seed + choice * _STREAM_GAP) % 2**64
        prompt = self.prompt[: len(self.prompt) - self.padding]
        prompt[:0] = [0] * self.virtual_tokens
        return Submit(request_id, prompt, msgspec.structs.replace(self.core_request, seed=seed))
