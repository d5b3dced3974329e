"""The settings of block diffusion, in which a model fills in blocks of masked tokens."""

import msgspec


class BlockDiffusion(msgspec.Struct, frozen=True):
    block_length: int
    denoising_steps: int
    confidence_threshold: float
    unmasking_strategy: str
    mask_token: int
