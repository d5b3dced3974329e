"""What the frontend needs to know about the model that a core has loaded."""

from typing import Literal

import msgspec

from engine.protocol.diffusion import BlockDiffusion
from engine.protocol.speech import SpeechInfo

Task = Literal["generate", "embed", "score", "transcribe"]


class EmbeddingInfo(msgspec.Struct, frozen=True):
    size: int = 0
    all_tokens: bool = False
    """Whether pooling reads every token's final state, and not only the last one's."""
    prefix: str = ""
    """sentence-transformers' default prompt, which goes before every text."""
    lower_case: bool = False
    prompts: dict[str, str] = {}
    """Those that a request may name in its place."""
    include_prompt: bool = True
    """Whether pooling reads the prompt's tokens too."""
    unit_length: bool = True
    refusal: str = ""
    """Why a model that generates cannot also embed."""


class ShortRope(msgspec.Struct, frozen=True):
    """longrope's short factors, where longer sequences are served too."""

    context: int
    """The most tokens of a sequence that uses them."""
    identity: str
    """Added to page keys, to keep these pages apart from those of a longer sequence."""


class WindowSpec(msgspec.Struct, frozen=True, tag=True):
    """Sliding-window layers that have device pages of their own."""

    window: int
    tables: int
    """Their share of a page takes this many device pages, each in a page table of its own."""
    alignment: int
    image_span: int = 0
    """The most tokens that one step must compute together."""

    def first_token(self, position: int) -> int:
        """The earliest position that attention may read for the token at `position`."""
        return max(0, position + 1 - self.window) // self.alignment * self.alignment

    def max_pages(self, page_size: int) -> int:
        """The most that attention reads for one token, or for one image."""
        return (self.window + self.alignment + self.image_span) // page_size + 2


class StateSpec(msgspec.Struct, frozen=True, tag=True):
    """The state of recurrent layers."""

    layout: str
    """It enters the keys of snapshots, so its form must not change."""
    snapshot_pages: int
    rolling_interval: int
    """While it decodes, a request's state is saved at every multiple of this many tokens."""


class ModelInfo(msgspec.Struct, frozen=True):
    hidden_size: int = 0
    task: Task = "generate"
    labels: list[str] = []
    has_experts: bool = False
    supports_images: bool = False
    pipelined: bool = False
    bidirectional: bool = False
    """It is an encoder, which has no pages."""
    embedding: EmbeddingInfo = EmbeddingInfo()
    pad_token_id: int | None = None
    short_rope: ShortRope | None = None
    cache_group: WindowSpec | StateSpec | None = None
    speech: SpeechInfo | None = None
    diffusion: BlockDiffusion | None = None
