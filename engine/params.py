"""What a caller asks for."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta

TokenCount = Annotated[int, Meta(ge=0, le=2**31 - 1)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]


class Retention(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Keep some of a request's pages ahead of others for a while.

    A page is of no use without those before it, so they are kept at least as well.
    """

    priority: Annotated[int, Meta(ge=1, le=100)] = 50
    seconds: Annotated[float, Meta(gt=0, le=24 * 3600)] = 300
    end: TokenCount | None = None
    """The range is the prompt up to this token. None is the whole prompt."""
    output: bool = False
    """The range is the prompt and the reply."""


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to continue a prompt. Values are checked when a request is made."""

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    """None, or more than fits, runs to the end of the context."""
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    """0 is greedy."""
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = 0
    """0 and -1 keep every token."""
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    seed: Annotated[int, Meta(ge=-(2**63))] | None = None
    stop: StopString | Annotated[Sequence[StopString], Meta(max_length=64)] = ()
    stop_token_ids: Annotated[Sequence[TokenCount], Meta(max_length=1024)] = ()
    ignore_eos: bool = False

    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    """Pages are shared only between requests with the same salt."""
    cache_store: bool = True
    """False reuses what is cached, and leaves nothing of this request in any tier."""
    cache_retention: Annotated[Sequence[Retention], Meta(max_length=16)] = ()
