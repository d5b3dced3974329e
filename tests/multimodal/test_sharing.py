"""A tower works beside the steps, and holds up no request but those that need it."""

import asyncio
import threading
from itertools import groupby

import pytest
import torch
import torch.nn.functional as F

from engine.multimodal import blocks, encoders
from engine.multimodal.encoder_cache import EncoderCache
from engine.protocol import messages as m
from engine.scheduler.admission import Admission
from engine.worker.model_runner import ModelRunner
from engine.worker.turns import Turns
from tests.multimodal.test_towers import EXACT, SHOWN, TALL, WIDE, agrees, ask
from tests.multimodal.vision_models import noise, prepared
from tests.support.core import open_core
from tests.support.models import prompt

ROOMY = EXACT | {"max_num_seqs": 4}


def take_brief_turns(monkeypatch):
    """Each turn is one operation."""
    monkeypatch.setattr(Turns, "pause", lambda self, _, real=Turns.pause: real(self, 1e-9))


class Endless:
    """Makes Qwen's tower compute on and on, until it is told to finish."""

    def __init__(self, monkeypatch):
        self.finish, self.begun, self.stopped = threading.Event(), asyncio.Event(), 0
        loop, real = asyncio.get_running_loop(), encoders.QwenEncoder._embed

        def embed(*args):
            loop.call_soon_threadsafe(self.begun.set)
            try:
                while not self.finish.is_set():
                    F.linear(torch.ones(2, 2), torch.ones(2, 2))
            finally:
                self.stopped += 1
            return real(*args)

        monkeypatch.setattr(encoders.QwenEncoder, "_embed", embed)


async def test_text_and_cached_images_are_answered_while_a_tower_runs(qwen, monkeypatch):
    async with open_core(qwen.folder, **ROOMY) as core:
        text, known = await core.generate(prompt(40), 6), await ask(core, qwen, *SHOWN, "?")
        tower = Endless(monkeypatch)
        slow = asyncio.create_task(ask(core, qwen, TALL, "?"))
        await tower.begun.wait()
        assert await core.generate(prompt(40), 6, cache_salt="cold") == text
        assert await ask(core, qwen, *SHOWN, "?") == known
        assert (await ask(core, qwen, "After other text", WIDE)).tokens
        assert not slow.done()
        tower.finish.set()
        assert agrees(qwen, await slow, TALL, "?")
        assert (await core.settle()).tower_seconds > 0


async def test_a_cleared_cache_keeps_no_image_even_of_a_running_tower(qwen, monkeypatch, tmp_path):
    async with open_core(qwen.folder, disk_cache_dir=tmp_path, **ROOMY) as core:
        await ask(core, qwen, *SHOWN, "?")
        tower = Endless(monkeypatch)
        running = asyncio.create_task(ask(core, qwen, TALL, "?"))
        await tower.begun.wait()
        await core.ask(m.ClearCache)
        tower.finish.set()
        await running
        assert not (await core.settle()).disk.cached_pages
        await ask(core, qwen, *SHOWN, "?")
        await ask(core, qwen, TALL, "?")
    assert tower.stopped == 3


async def test_an_abort_stops_the_tower_before_the_model_sleeps(qwen, monkeypatch):
    tower = Endless(monkeypatch)
    async with open_core(qwen.folder, **ROOMY) as core:
        chats = (prepared(qwen.chats(), image, "?") for image in (WIDE, TALL))
        requests = [core.submit(chat.tokens, media=chat.media) for chat in chats]
        await tower.begun.wait()
        for request in requests:
            core.inbox.send(m.Abort(request))
        await core.command(m.Sleep())
        assert tower.stopped == 1  # and the other image was never begun
        await core.command(m.Wake())
        tower.finish.set()
        assert agrees(qwen, await ask(core, qwen, WIDE, "?"), WIDE, "?")
        await core.settle()


async def test_steps_run_inside_an_image_and_change_no_bit(qwen, monkeypatch):
    events, run, attend = [], ModelRunner._forward_step, blocks.InBlocks._attention
    take_brief_turns(monkeypatch)
    async with open_core(qwen.folder, **ROOMY) as core:
        alone = await ask(core, qwen, WIDE, "?", cache_salt="alone")
        monkeypatch.setattr(ModelRunner, "_forward_step", lambda *a: events.append("s") or run(*a))
        monkeypatch.setattr(
            blocks.InBlocks, "_attention", lambda *a, **k: events.append("a") or attend(*a, **k)
        )

        async def keep_decoding(tokens):
            while True:
                await core.generate(prompt(8), tokens)

        others = [asyncio.create_task(keep_decoding(tokens)) for tokens in (499, 311)]
        assert await ask(core, qwen, WIDE, "?") == alone
        for other in others:
            other.cancel()
    assert "asa" in "".join(kind for kind, _ in groupby(events))


async def test_a_slow_disk_holds_up_no_step(idefics, tmp_path, monkeypatch):
    async with open_core(idefics.folder, disk_cache_dir=tmp_path, **ROOMY) as core:
        first = await ask(core, idefics, *SHOWN, "Red?")
    reading, done, read = asyncio.Event(), threading.Event(), EncoderCache.read
    loop = asyncio.get_running_loop()

    def slowly(*args):
        loop.call_soon_threadsafe(reading.set)
        done.wait(60)
        return read(*args)

    monkeypatch.setattr(EncoderCache, "read", slowly)
    async with open_core(idefics.folder, disk_cache_dir=tmp_path, **ROOMY) as core:
        waiting = asyncio.create_task(ask(core, idefics, *SHOWN, "Blue?"))
        await reading.wait()
        assert len((await core.generate(prompt(40), 6)).tokens) == 6 and not waiting.done()
        done.set()
        assert (await waiting).cached and await ask(core, idefics, *SHOWN, "Red?") == first


async def test_a_tower_that_fails_fails_only_its_request(qwen, monkeypatch):
    async with open_core(qwen.folder, **ROOMY) as core:
        with monkeypatch.context() as patch:
            patch.setattr(encoders.QwenEncoder, "_embed", lambda *_: torch.ones(3, 3))
            both = ask(core, qwen, WIDE, "?"), core.generate(prompt(40), 6)
            failed, text = await asyncio.gather(*both, return_exceptions=True)
        assert "could not be embedded" in str(failed) and len(text.tokens) == 6
        assert agrees(qwen, await ask(core, qwen, WIDE, "?"), WIDE, "?")
        await core.settle()


@pytest.mark.full
@pytest.mark.parametrize("settings", [{}, {"image_cache": 0}], ids=["after", "during"])
async def test_a_preempted_request_gets_its_image_again(vision_model, monkeypatch, settings):
    """All three are admitted, and the pool has room for only one to finish."""
    monkeypatch.setattr(Admission, "headroom", lambda *_: 0)
    if settings:
        take_brief_turns(monkeypatch)
    questions = [(letter, noise(61, 35, seed), "?") for seed, letter in enumerate("abc")]
    length = len(prepared(vision_model.chats(), *questions[0]).tokens)
    pool, request = 3 * (length + 16), {"tokens": 2 * length + 32, "cache_store": False}
    async with open_core(vision_model.folder, device_cache_tokens=pool, **ROOMY | settings) as core:
        answers = await asyncio.gather(*(ask(core, vision_model, *q, **request) for q in questions))
        assert (await core.settle()).preemptions
        for question, answer in zip(questions, answers, strict=True):
            assert await ask(core, vision_model, *question, **request) == answer


@pytest.mark.parametrize("flops", [1, 3000, 20_000])
def test_large_operations_are_cut_into_blocks_with_the_same_result(monkeypatch, flops):
    monkeypatch.setitem(blocks.BLOCK_FLOPS, "cpu", flops)
    torch.manual_seed(0)
    x, weight, kernel = torch.randn(2, 5, 13, 8), torch.randn(24, 8), torch.randn(40, 5, 13, 8)
    mask = torch.rand(2, 1, 13, 13) < 0.7
    for operation in (
        lambda: F.linear(x, weight, weight[:, 0]),
        lambda: F.conv2d(x, kernel),
        lambda: F.scaled_dot_product_attention(x, x * 2, x + 1, attn_mask=mask, scale=0.2),
    ):
        pauses, whole = [], operation()
        with blocks.InBlocks(x.device, lambda: pauses.append(1)):  # noqa: B023
            cut = operation()
        assert len(pauses) > 1 and torch.allclose(cut, whole, atol=1e-4)
