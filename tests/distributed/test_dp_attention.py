"""Each rank attends for its own requests, and tokens travel to the experts."""

import asyncio

import pytest

from engine import EngineError
from engine.config import make_config
from engine.distributed.balancer import Balancer
from engine.distributed.collectives import ProcessGroup
from engine.distributed.transfers import TransferStream
from engine.models.mlp import FusedMoE
from engine.protocol import messages as m
from engine.protocol.core_request import CoreRequest, LogitsParams, Media
from tests.distributed.layouts import DP, HALVES, split_core
from tests.distributed.test_experts import lopsided
from tests.multimodal.test_towers import WIDE, agrees, ask
from tests.multimodal.vision_models import Seer
from tests.support.adapters import save_lora
from tests.support.families import make_model, save
from tests.support.models import logprob_error, prompt

pytestmark = pytest.mark.usefixtures("ranks")

DOCUMENT = prompt(53)
MIXTURES = "mixtral", "granitemoe", "qwen3_moe", "gpt_oss", "deepseek_v32", "gemma4_text"
MIXTURES += "qwen3_next", "nemotron_h", "granitemoehybrid"
SWEEP = [(family, layout) for family in MIXTURES for layout in (DP, HALVES)]
SWEEP += [("deepseek_v3", DP), ("mixtral", HALVES | {"tp": 3})]


async def answers(folder, layout):
    async with split_core(folder, layout, max_num_batched_tokens=32) as core:
        alone = await core.generate(DOCUMENT, 5)
        prompts = DOCUMENT, *(prompt(9 * seed - 8, seed) for seed in range(1, 6))
        several = await asyncio.gather(*(core.generate(each, 7) for each in prompts))
        stats = await core.settle()
    return [alone, *several], stats


@pytest.mark.parametrize(
    ("family", "layout"),
    [("deepseek_v3", HALVES), *(pytest.param(*case, marks=pytest.mark.full) for case in SWEEP)],
    ids=str,
)
async def test_it_gives_the_bits_of_one_device_and_stores_a_page_once(tmp_path, family, layout):
    model = make_model(family)
    split, stats = await answers(save(model, tmp_path), layout)
    assert logprob_error(model, DOCUMENT, split[0]) < 0.001
    whole, expected = await answers(tmp_path, {})
    assert split == whole
    assert split[1].cached == whole[1].cached
    assert stats.page_bytes == expected.page_bytes
    assert stats.device.capacity_pages == layout["tp"] * expected.device.capacity_pages
    for count in ("computed_tokens", "generated_tokens"):
        assert getattr(stats, count) == getattr(expected, count)
    assert all(all(layer.tokens_by_rank) for layer in stats.experts.values())


async def test_an_idle_rank_runs_only_experts_and_busy_ranks_share_their_steps(tmp_path, ranks):
    steps = []

    def note(message):
        if isinstance(plan := getattr(message, "message", None), m.StepPlan):
            steps.append(bool(plan.decodes or plan.chunks))
        return message

    async with split_core(save(make_model("mixtral"), tmp_path), DP) as core:
        ranks[0].before = note
        await core.generate(DOCUMENT, 6)
        assert steps == [False] * 6
        await asyncio.gather(*(core.generate(prompt(40, seed), 6) for seed in (1, 2)))
        assert steps[6:] == [True] * 6
        assert (await core.settle()).steps == 12


async def test_one_half_computes_while_the_other_travels(tmp_path, monkeypatch):
    events, start_now, run_experts = [], TransferStream.start_now, FusedMoE._run_experts

    def note(ops, event):
        events.append((ops, event))

    def start(stream, work):
        note(stream._ops, "start")
        wait = start_now(stream, work)
        return lambda: (note(stream._ops, "wait"), wait())

    def compute(layer, *operands):
        note(layer._ops, "experts")
        return run_experts(layer, *operands)

    monkeypatch.setattr(TransferStream, "start_now", start)
    monkeypatch.setattr(FusedMoE, "_run_experts", compute)
    folder = save(make_model("mixtral", num_hidden_layers=1), tmp_path)
    async with split_core(folder, HALVES, overlap_min_tokens=20) as core:
        events.clear()
        await core.generate(DOCUMENT, 2)
    first = [event for ops, event in events if ops is events[0][0]]
    halves = ["start", "start", *["wait", "experts", "start"] * 2, "wait", "wait"]
    assert first[:10] == halves
    assert "start" not in first[10:], "a step of one token is not cut"


@pytest.mark.full
async def test_all_that_a_request_may_ask_for_survives_being_cut(tmp_path):
    model = make_model("qwen3_moe")
    save_lora(model, tmp_path / "lora", target_modules=["q_proj", "o_proj"])
    rows = model.get_input_embeddings().weight[10:40].detach().numpy().tobytes()

    async def ask_all(layout):
        async with split_core(save(model, tmp_path / "model"), layout) as core:
            adapter, _ = await asyncio.gather(*[core.load_adapter(tmp_path / "lora") for _ in "ab"])
            requests = (
                {"adapter": adapter},
                {"logits_params": LogitsParams(repetition_penalty=1.5, top_logprobs=2)},
                {"media": [Media("embeddings", b"1", [(12, 30)], rows)]},
                {"prompt_logprobs": 1},
                {"routed_experts": True},
            )
            replies = [await core.generate(DOCUMENT, 4, **each) for each in requests]
            await core.command(m.Sleep())
            await core.command(m.Wake())
            await core.command(m.LoadWeights(str(tmp_path / "model")))
            shared = prompt(200, 7)  # which decodes read together
            await core.generate(shared, 1)
            replies += await asyncio.gather(*(core.generate([*shared, n], 6) for n in range(4)))
        scores, routes = replies[3].outputs[0].prompt_logprobs, replies[4].outputs[0].extra
        return replies, scores, routes

    assert await ask_all(HALVES) == await ask_all({})


@pytest.mark.full
async def test_copies_of_busy_experts_share_their_tokens_and_change_no_bit(tmp_path):
    layout = DP | {"enable_eplb": True, "eplb_config": {"step_interval": 2}}
    split, stats = await answers(save(lopsided(), tmp_path), layout)
    assert split == (await answers(tmp_path, {}))[0]
    assert any(max(layer.copies) == 2 for layer in stats.experts.values())
    assert all(all(layer.tokens_by_rank) for layer in stats.experts.values())


@pytest.mark.full
async def test_a_transfer_that_fails_in_one_half_ends_the_core(tmp_path, monkeypatch):
    def fail(group, *_):
        group._call("allreduce", [])

    with pytest.raises(EngineError, match="could not be reached"):
        async with split_core(save(make_model("mixtral"), tmp_path), HALVES) as core:
            monkeypatch.setattr(ProcessGroup, "all_to_all", fail)
            await core.generate(DOCUMENT)


def test_prefills_are_balanced_and_a_prefix_stays_on_its_rank_until_that_is_busy():
    balancer, ids = Balancer(ranks=2, page_size=16, num_pages=1000), iter(range(100))

    def assign(tokens):
        return balancer.assign(m.Submit(next(ids), tokens, CoreRequest()))

    long = prompt(900)
    assert [assign(long), *(assign(prompt(320, seed)) for seed in (1, 2, 3, 4))] == [0, 1, 1, 1, 0]
    balancer.on_finished(range(5))
    assert [assign([*long, n]) for n in range(10)].index(1) > 5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enable_dp_attention": True}, "enable_dp_attention needs a tp of 2"),
        (DP | {"pp": 2}, "needs a pp of 1"),
        (DP | {"cp": 2}, "needs a cp of 1"),
        (DP | {"enable_sequence_parallel": True}, "needs enable_sequence_parallel off"),
        (HALVES | {"speculate": "ngram"}, "enable_microbatch needs speculate off"),
        (DP | {"dp": 2, "prefill_replicas": 1}, "needs prefill_replicas 0"),
        ({"tp": 2, "enable_microbatch": True}, "enable_microbatch needs enable_dp_attention"),
        (DP | {"overlap_min_tokens": 4}, "overlap_min_tokens needs"),
        ({"enable_sequence_parallel": True}, "enable_sequence_parallel needs a tp of 2"),
        ({"tp": 2, "pp_buffer_stages": 1}, "pp_buffer_stages needs a pp of 2"),
    ],
    ids=str,
)
def test_settings_that_do_not_go_together_are_refused(settings, cause):
    with pytest.raises(EngineError, match=cause):
        make_config(model="m", **settings)


async def test_a_model_without_experts_is_refused(tiny):
    with pytest.raises(EngineError, match="enable_dp_attention needs a model with experts"):
        async with split_core(tiny, DP):
            pass


@pytest.mark.full
async def test_a_step_may_be_cut_within_an_image(tmp_path):
    seer = Seer("qwen3_vl_moe", tmp_path)
    async with split_core(tmp_path, HALVES) as core:
        assert agrees(seer, await ask(core, seer, "Is ", WIDE, "?"), "Is ", WIDE, "?")
