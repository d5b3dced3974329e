"""What a request may ask of a model that fills in a block's tokens in any order."""

from dataclasses import replace

import msgspec

from engine.errors import InvalidRequest
from engine.frontend.chat.template import RenderedChat
from engine.protocol.params import SamplingParams, is_set

_LEFT_TO_RIGHT = (
    "structured_outputs logit_bias allowed_token_ids first_token_ids bad_words token_healing "
    "min_tokens presence_penalty frequency_penalty prompt_logprobs logprobs_mode "
    "return_routed_experts"
)
_NEUTRAL_AT_ONE = "repetition_penalty", "typical_p"


def checked_for_diffusion(params: SamplingParams, pooled: bool) -> SamplingParams:
    """As in SDAR's own loop, a penalty in the model's generation config is not applied."""
    if pooled:
        raise InvalidRequest("a block diffusion model cannot embed or score", "model")
    given = [name for name in _LEFT_TO_RIGHT.split() if is_set(params, name)]
    given += [name for name in _NEUTRAL_AT_ONE if getattr(params, name) not in (None, 1)]
    if given:
        raise InvalidRequest(f"{given[0]} cannot be used with a block diffusion model", given[0])
    return msgspec.structs.replace(params, repetition_penalty=1.0)


def without_grammar(chat: RenderedChat) -> RenderedChat:
    """Tool calls are then parsed from free text, which will do unless more was promised."""
    tools = chat.reply_format.tools
    if tools.must_call or tools.strict:
        message = "a block diffusion model takes neither a forced tool_choice nor strict tools"
        raise InvalidRequest(message, "tools")
    return replace(chat, structured=None)
