"""Towers that are quantized, on a device of their own, or on a model's several ranks."""

import asyncio
import threading

import pytest
import torch
from safetensors.torch import save_file

from engine import EngineError
from engine.config import make_config
from engine.models.quantization import rounding
from engine.multimodal import encoders
from engine.multimodal.audio.encoders import AudioEncoder
from engine.multimodal.placement import TowerPlacement
from engine.multimodal.quantized import linears_in_layers
from engine.protocol import messages as m
from engine_kernels.weights import dequantize
from tests.audio.test_chat import open_chat
from tests.distributed.conftest import ranks as ranks
from tests.distributed.layouts import CP, PP, SP, TP
from tests.multimodal.test_towers import EXACT, TALL, WIDE, agrees, ask
from tests.multimodal.vision_models import Seer, prepared
from tests.support.audio_models import Hearer, hears
from tests.support.core import open_core
from tests.support.models import prompt
from tests.support.whisper import encoded, melody

full = pytest.mark.full
DATA = {"mm_encoder_tp_mode": "data"}

CONTENT = "Is ", WIDE, "like", TALL
OTHERS = "idefics3", "gemma3", "gemma4", "qwen3_vl"


@pytest.fixture
def embedders(monkeypatch):
    """The encoder that computed each run."""
    seen = []
    for kind in {AudioEncoder, *encoders.Encoder.__subclasses__()}:

        def embed(self, *args, real=kind._embed):
            seen.append(self)
            return real(self, *args)

        monkeypatch.setattr(kind, "_embed", embed)
    return seen


def round_tower(model, method):
    """Give transformers' tower the values that quantizing leaves."""
    for name, linear in linears_in_layers(model):
        if any(part in name for part in ("visual", "vision", "audio")):
            inputs = linear.in_features
            padded = torch.nn.functional.pad(linear.weight.data, (0, -inputs % 32))
            linear.weight.data = dequantize(rounding.METHODS[method](padded))[:, :inputs].float()


@pytest.mark.parametrize(
    ("family", "method", "kernels"),
    [
        ("qwen2_5_vl", "int8", "cpu"),
        *(pytest.param(family, "int4", "cpu", marks=full) for family in OTHERS),
        pytest.param("qwen2_5_vl", "fp8", "reference", marks=full),
        pytest.param("idefics3", "int8", "cuda", marks=full),
    ],
)
async def test_a_quantized_tower_has_its_own_pages_and_shares_those_of_text(
    tmp_path, family, method, kernels
):
    seer, content = Seer(family, tmp_path / "model"), ("A text of over one page", WIDE, "?")
    settings = EXACT | {"disk_cache_dir": tmp_path / "pages", "kernels": kernels}
    if kernels == "cuda" and torch.cuda.is_available():
        settings["device"] = "cuda"
    async with open_core(seer.folder, **settings) as core:
        plain = await ask(core, seer, *content, tokens=2)
    async with open_core(seer.folder, mm_encoder_quantization=method, **settings) as core:
        narrow = await ask(core, seer, *content, tokens=2)
    round_tower(seer.model, method)
    assert agrees(seer, narrow, *content) and narrow.logprobs != plain.logprobs
    assert 16 <= narrow.cached["disk"] <= 48


@full
@pytest.mark.parametrize("family", ["qwen2_audio", "voxtral", "qwen3_asr"])
async def test_a_quantized_audio_tower(tmp_path, family):
    model, file = Hearer(family, tmp_path / "model"), encoded(melody(2))
    for settings in ({}, {"mm_encoder_quantization": "int4"}):
        async with open_chat(model.folder, disk_cache_dir=tmp_path / "pages", **settings) as chat:
            tokens, answer = await chat(hears(file))
    round_tower(model.model, "int4")
    assert answer.logprobs == pytest.approx(model.logprobs(file, tokens, answer.tokens), abs=2e-3)
    assert not answer.cached


@full
@pytest.mark.parametrize("layout", [{}, TP, PP | DATA], ids=str)
async def test_a_quantized_tower_takes_new_weights_and_sleeps(tmp_path, ranks, layout):
    seer, name = Seer("idefics3", tmp_path / "model"), "model.vision_model.encoder.layers.0.mlp.fc1"
    weight = seer.model.get_submodule(name).weight.data.mul_(-3)
    save_file({f"{name}.weight": weight}, tmp_path / "update")
    async with open_core(seer.folder, mm_encoder_quantization="int8", **EXACT | layout) as core:
        await ask(core, seer, WIDE, "?")
        for action in (m.LoadWeights(str(tmp_path / "update")), m.Sleep(), m.Wake()):
            await core.command(action)
        answer = await ask(core, seer, WIDE, "?")
    round_tower(seer.model, "int8")
    assert agrees(seer, answer, WIDE, "?")


async def test_a_tower_on_another_device_takes_no_turns(qwen, monkeypatch):
    """With one device here, it is only told that it is elsewhere."""
    monkeypatch.setattr(TowerPlacement, "shares_device", False)
    begun, stepped, real = threading.Event(), threading.Event(), encoders.QwenEncoder._embed

    def embed(*args):
        rows = real(*args)
        begun.set()
        assert stepped.wait(60)  # which it could not be, if this were in a turn
        return rows

    monkeypatch.setattr(encoders.QwenEncoder, "_embed", embed)
    async with open_core(qwen.folder, mm_encoder_device="cpu", **EXACT) as core:
        slow = asyncio.create_task(ask(core, qwen, WIDE, "?"))
        await asyncio.to_thread(begun.wait, 60)
        assert (await core.generate(prompt(40), 6)).tokens
        stepped.set()
        assert agrees(qwen, await slow, WIDE, "?")


async def test_flags_that_cannot_be_honoured_are_refused(qwen, tiny):
    with pytest.raises(EngineError, match="mm_encoder_device needs mm_encoder_tp_mode first"):
        make_config(model="m", mm_encoder_device="cpu", **TP | DATA)
    for folder, settings, cause in (
        (qwen.folder, {"mm_encoder_device": "cuda:99"}, "mm_encoder_device 'cuda:99': torch sees"),
        (tiny, {"mm_encoder_quantization": "int8"}, "mm_encoder_quantization needs a vision"),
    ):
        with pytest.raises(EngineError, match=cause):
            async with open_core(folder, **settings):
                pass


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_vl", PP),  # the second stage adds deepstack features too
        *(
            pytest.param(family, layout, marks=full)
            for family, layout in [
                ("idefics3", TP | DATA),
                ("idefics3", PP),
                ("qwen2_5_vl", TP),
                ("qwen2_5_vl", PP | DATA),
                ("qwen3_vl", TP | PP | DATA),
                ("qwen3_vl", {"pp": 3}),
                ("qwen3_5", TP | {"speculate": "ngram"}),
                ("qwen3_vl", TP | CP),
                ("qwen3_vl", SP | PP),
                ("gemma3", PP),
                ("gemma4", TP | DATA),
                ("gemma4", PP),
            ]
        ),
    ],
    ids=str,
)
async def test_images_on_several_ranks_and_after_a_restart(
    tmp_path, ranks, embedders, family, layout
):
    seer = Seer(family, tmp_path / "model")
    settings = EXACT | layout | {"disk_cache_dir": tmp_path / "pages", "enforce_eager": True}
    async with open_core(seer.folder, **settings) as core:
        cold = await ask(core, seer, *CONTENT, "at all?")
        await core.settle()
    media = prepared(seer.chats(), *CONTENT).media
    assert len(embedders) == sum(len(image.spans) for image in media)
    if family == "idefics3":
        assert len(set(embedders)) == (2 if "mm_encoder_tp_mode" in layout else 1)
    embedders.clear()
    async with open_core(seer.folder, **settings) as core:
        warm = await ask(core, seer, *CONTENT, "at all?")
    assert agrees(seer, cold, *CONTENT, "at all?") and warm == cold
    assert list(warm.cached) == ["disk"] and not embedders


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("voxtral", TP | DATA),
        pytest.param("qwen2_audio", PP, marks=full),
        pytest.param("qwen3_asr", TP | PP | DATA, marks=full),
    ],
    ids=str,
)
async def test_clips_on_several_ranks_and_after_a_restart(
    tmp_path, ranks, embedders, family, layout
):
    model = Hearer(family, tmp_path / "model")
    file = encoded(melody(2 if family == "qwen2_audio" else 5))
    async with open_chat(model.folder, disk_cache_dir=tmp_path / "pages", **layout) as chat:
        tokens, cold = await chat(hears(file))
    assert (len(set(embedders)) > 1) == ("mm_encoder_tp_mode" in layout)
    embedders.clear()
    async with open_chat(model.folder, disk_cache_dir=tmp_path / "pages", **layout) as chat:
        _, warm = await chat(hears(file))
    assert cold.logprobs == pytest.approx(model.logprobs(file, tokens, cold.tokens), abs=0.001)
    assert warm == cold and list(warm.cached) == ["disk"] and not embedders


@full
async def test_under_dp_attention_each_rank_encodes_its_own_requests(tmp_path, ranks, embedders):
    seer, questions = Seer("qwen3_vl_moe", tmp_path), [("a", WIDE, "?"), ("b", TALL, "?")]
    async with open_core(seer.folder, enable_dp_attention=True, **EXACT | TP) as core:
        answers = await asyncio.gather(*(ask(core, seer, *each) for each in questions))
        assert (await core.settle()).tower_seconds > 0
    assert len(set(embedders)) == 2
    assert all(agrees(seer, a, *each) for a, each in zip(answers, questions, strict=True))
