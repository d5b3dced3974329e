"""Attention over a part of each sequence, as context parallelism asks for it."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.operands import (
    CPU,
    REFERENCE,
    Heads,
    activations,
    assert_close,
    make_batch,
    rope_table,
    shuffled_tables,
    unwritten_pages,
)

HEADS, LATENT = Heads(2, 1, 32), 48
SPANS = [(-1, 0), (600, 601), (-4, 3), (590, 596)]
"""The third has more tokens than keys, and its first sees none."""
LOOKAHEAD = [0, 0, 3, 3, 2, 2, 1, 1, 0, 3, 2, 2, 1, 1, 0]


@pytest.mark.parametrize("latent", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("invariant", [True, pytest.param(False, marks=pytest.mark.full)])
def test_attention_gives_each_rows_log_sum_exp(ops, latent, invariant):
    ops.batch_invariant, whole = invariant, [(0, end) for _, end in SPANS[1:]]
    tables = shuffled_tables([end for _, end in SPANS], HEADS.page_size)
    pages, tokens = sum(map(len, tables)) + 1, len(LOOKAHEAD)
    queries, rotated = activations(ops, tokens, 64), activations(ops, tokens, 32)
    history = activations(ops, sum(end for _, end in whole), HEADS.qkv_width)
    latents = torch.randn(pages, HEADS.page_size, LATENT).to(ops.kv_dtype)

    def attend(backend, device):
        batch = make_batch(SPANS, tables, HEADS.page_size, device)
        logs = torch.full((tokens, 2), torch.nan, device=device)
        batch = replace(batch, lookahead=batch.lengths.new_tensor(LOOKAHEAD), log_sum_exp=logs)
        if latent:
            operands = (x.to(device) for x in (queries, rotated, latents))
            out = backend.latent_attention(*operands, batch, 2, 0.2)
        else:
            kv = unwritten_pages(ops, pages, HEADS)[:, 1].to(device)
            stored = make_batch(whole, tables[1:], HEADS.page_size, device)
            rope = rope_table(601, HEADS.size).to(device)
            backend.rope_and_store(history.to(device, copy=True), rope, kv, stored)
            out = backend.attention(queries.to(device), kv, batch, 0.2)
        return out, logs.clamp(min=-1e29)

    (out, logs), expected = attend(ops, ops.device), attend(REFERENCE, CPU)
    assert (expected[1][:, 0] < -1e28).nonzero().flatten().tolist() == [0, 2]
    assert_close(out, expected[0], ops.kv_dtype)
    assert_close(logs, expected[1], ops.kv_dtype)
