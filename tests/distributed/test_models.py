"""However a model is split, it gives what it gives on one device."""

import asyncio
import json

import pytest

from engine import EngineError
from engine.config import make_config
from engine.distributed import partition
from engine.models.weight_loader import shard_weight
from engine.protocol import messages as m
from engine.protocol.core_request import LogitsParams, Media
from tests.distributed.layouts import EP, PP, SPARE, TP, split_core
from tests.multimodal.vision_models import Seer
from tests.support.adapters import save_lora, save_prompt_adapter
from tests.support.families import FAMILIES, make_model, save
from tests.support.models import logprob_error, prompt
from tests.support.weights import some_quantized

pytestmark = pytest.mark.usefixtures("ranks")

DOCUMENT = prompt(53)
ODD_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}
MIXTURES = "mixtral", "granitemoe", "qwen3_moe", "deepseek_v3", "gpt_oss"
CASES = [
    ("llama", ODD_HEADS, TP),
    ("qwen3", {}, {"tp": 3}),  # two KV heads, of which one is shared
    ("phi3", {}, TP),
    ("gemma2", {"num_hidden_layers": 4}, {"pp": 3}),
    ("granitemoe", {}, TP),
    ("deepseek_v3", {}, EP | PP),
]
SWEEP = [(family, {}, layout) for family in FAMILIES for layout in (TP, PP)]
SWEEP += [(family, {}, EP) for family in MIXTURES] + [("llama", {}, {"tp": 4})]


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    CASES + [pytest.param(*case, marks=pytest.mark.full) for case in SWEEP if case not in CASES],
    ids=str,
)
async def test_a_split_model_is_right_and_the_same_in_any_batch(tmp_path, family, changes, layout):
    model = make_model(family, **changes)
    async with split_core(save(model, tmp_path), layout, max_num_batched_tokens=32) as core:
        alone = await core.generate(DOCUMENT, 5)
        assert logprob_error(model, DOCUMENT, alone) < 0.001
        others = (core.generate(prompt(5 + 9 * seed, seed), 7) for seed in (1, 2, 3))
        warm, *_ = await asyncio.gather(core.generate(DOCUMENT, 5), *others)
        assert (warm, warm.cached) == (alone, {"device": 48})


@pytest.mark.full
@pytest.mark.parametrize("layout", [TP, PP], ids=str)
async def test_a_split_qwen_with_a_tower_serves_its_text(tmp_path, layout):
    seer = Seer("qwen3_5", tmp_path)
    async with split_core(tmp_path, layout) as core:
        answer = await core.generate(DOCUMENT, 3)
        assert core.ready.result().model.supports_images
    assert logprob_error(seer.model, DOCUMENT, answer) < 0.001


async def test_a_rank_holds_only_its_shard_and_knows_the_whole_digest(tiny, ranks):
    def size(loaded):
        return sum(tensor.nbytes for tensor in loaded.runner.loader.tensors)

    async with split_core(tiny, {}) as core:
        whole = core.ready.result()
        page = (await core.settle()).page_bytes
    async with split_core(tiny, TP | PP) as core:
        assert core.ready.result().weights == whole.weights
        assert core.ready.result().root != whole.root
        assert (await core.settle()).page_bytes == page
    float32_bytes = 2 * (tiny / "model.safetensors").stat().st_size
    assert [size(each.rank.worker.loaded) < 0.33 * float32_bytes for each in ranks] == [True] * 3
    assert {each.rank.worker.loaded.runner.pages.shape[1] for each in ranks} == {page // 4}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", TP | PP),
        *(pytest.param(family, TP, marks=pytest.mark.full) for family in ("phi3", "deepseek_v3")),
    ],
    ids=str,
)
@pytest.mark.usefixtures("gpu_captures")
async def test_adapters_are_split_with_their_modules(tmp_path, family, layout):
    model = make_model(family, **{"first_k_dense_replace": 2} if family == "deepseek_v3" else {})
    names = {name.rpartition(".")[2] for name, _ in model.named_modules() if "_proj" in name}
    targets = sorted(names - {"kv_b_proj"})
    everywhere = save_lora(model, tmp_path / "all", target_modules=targets)
    late = save_lora(
        model, tmp_path / "late", 1, target_modules=["o_proj"], layers_to_transform=[1]
    )
    async with split_core(save(model, tmp_path / "model"), layout) as core:
        adapters = [await core.load_adapter(tmp_path / name) for name in ("late", "all")]
        answers = (core.generate(DOCUMENT, 4, adapter=adapter) for adapter in (*adapters, None))
        for expected, answer in zip(
            (late, everywhere, model), await asyncio.gather(*answers), strict=True
        ):
            assert logprob_error(expected, DOCUMENT, answer) < 0.001


async def test_all_that_a_request_may_ask_for_is_as_on_one_device(tmp_path):
    model = make_model("granite")
    save_prompt_adapter(model, tmp_path / "prompt", 3)
    logits_params = LogitsParams(
        repetition_penalty=1.5, logit_bias={7: 3.0}, top_logprobs=2, min_p=0.05
    )
    rows = model.get_input_embeddings().weight[10:14].detach().numpy().tobytes()
    embeddings = [Media("embeddings", b"1", [(2, 4)], rows)]

    async def ask_all(layout):
        async with split_core(save(model, tmp_path / "model"), layout) as core:
            adapter = await core.load_adapter(tmp_path / "prompt")
            virtual = {"adapter": adapter, "media": [Media("adapter", b"2", [(0, 3)])]}
            recipes = (
                {"logits_params": logits_params},
                {"media": embeddings},
                virtual,
                {"prompt_logprobs": 1},
            )
            *answers, pooled = await asyncio.gather(
                *(core.generate(DOCUMENT, 6, **core_request) for core_request in recipes),
                core.generate(DOCUMENT, 1, pooled=True),
            )
        numbers = [logprob for answer in answers for logprob in answer.logprobs]
        numbers += [entry.logprob for entry in answers[3].outputs[0].prompt_logprobs]
        numbers += [score for _, score in answers[0].outputs[0].tokens[0].top]
        return [answer.tokens for answer in answers], numbers + pooled.outputs[0].extra.pooled

    (tokens, numbers), split = await ask_all({}), await ask_all(TP | PP)
    assert len(numbers) == 4 * 6 + 52 + 2 + 64
    assert split == (tokens, pytest.approx(numbers, abs=0.001))


async def test_a_quantized_model_is_split_with_the_numbers_of_the_whole(tmp_path):
    """The reference kernels do not round activations, which a shard would do over fewer."""
    model = make_model("qwen3_moe", moe_intermediate_size=64, intermediate_size=160)
    plan = {"default": "int4", "modules": {"*.1.mlp.*": "fp8-block", "*.0.self_attn.*": "int8"}}
    (file := tmp_path / "plan.json").write_text(json.dumps(plan))
    answers = []
    for layout in ({}, TP | PP):
        settings = {"quantization": str(file), "kernels": "reference"}
        async with split_core(save(model, tmp_path / "model"), layout, **settings) as core:
            answers.append(await core.generate(DOCUMENT, 4))
    assert answers[1].logprobs == pytest.approx(answers[0].logprobs, abs=0.001)
    assert logprob_error(model, DOCUMENT, answers[1]) > 0.01


@pytest.mark.full
@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
async def test_the_cpu_kernels_run_quantized_shards(tmp_path, quantization):
    folder, scores = save(make_model("llama", intermediate_size=160), tmp_path), []
    for layout in ({}, TP):
        async with split_core(folder, layout, quantization=quantization) as core:
            answer = await core.generate(DOCUMENT, 1, prompt_logprobs=0)
        scores.append([entry.logprob for entry in answer.outputs[0].prompt_logprobs])
    assert sum(abs(a - b) for a, b in zip(*scores, strict=True)) / len(scores[0]) < 0.05


def test_a_weight_whose_groups_cannot_be_cut_is_refused_by_name():
    weight = some_quantized("int4", 16, 128, group=32, order=True)
    with pytest.raises(EngineError, match=r"down_proj: .* activation order"):
        shard_weight({"down_proj": weight}, partition.intermediate(128, 1, 2), None)


async def test_random_weights_are_the_same_on_any_stage(tiny):
    answers = []
    for layout in ({}, PP):
        async with split_core(tiny, layout, load_format="dummy") as core:
            answers.append(await core.generate(DOCUMENT, 3))
    assert answers[0] == answers[1]


@pytest.mark.parametrize("layout", [{"pp": 3}, SPARE], ids=str)
async def test_a_pipeline_has_a_batch_in_flight_for_each_stage(tmp_path, ranks, layout):
    plans = []

    def note(message):
        if isinstance(plan := getattr(message, "message", None), m.StepPlan):
            plans.append({*plan.decodes, *(chunk.request_index for chunk in plan.chunks)})
            in_flight.append(len(plans) - len(results))
        return message

    in_flight, results = [], []
    folder = save(make_model("llama", num_hidden_layers=3), tmp_path)
    async with split_core(folder, layout, max_num_seqs=6) as core:
        send, ranks[0].before = core.inbox.send, note
        core.inbox.send = lambda message: (
            results.extend([message] * isinstance(message, m.StepResult)),
            send(message),
        )
        await asyncio.gather(*(core.generate(prompt(4, seed), 8) for seed in range(6)))
    assert max(in_flight) == 3
    # Batches that return together may be sent again in another order.
    assert 6 in (len(set().union(*plans[at : at + 3])) for at in range(3, len(plans)))
    assert {len(plan) for plan in plans[3:8]} == {2}


def test_parts_cover_their_whole_once_in_sizes_that_kernels_take():
    for ranks in range(1, 9):
        for size in range(16 * ranks, 3000, 48):
            parts = [partition.intermediate(size, index, ranks) for index in range(ranks)]
            assert [0, *(p.stop for p in parts)] == [*(p.start for p in parts), size]
            assert all(part.size > 0 and part.size % 16 == 0 for part in parts)
        for keys in range(1, 9):
            for group in range(-(-ranks // keys), 9):
                pairs = [
                    partition.heads(keys * group, keys, index, ranks) for index in range(ranks)
                ]
                owned = [
                    head for queries, _ in pairs for head in range(queries.start, queries.stop)
                ]
                assert owned == list(range(keys * group))
                for queries, own in pairs:
                    assert (queries.start // group, -(-queries.stop // group)) == own[1:]
                    assert queries.size > 0 == queries.size % own.size


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tp": 5}, "tp 5 is more than the model's 4 attention heads"),
        ({"pp": 3}, "pp 3 is more than the model's 2 layers"),
        (EP, "needs a model with experts"),
        (TP | {"device": "cuda:99"}, "need 101 CUDA devices"),
        (TP | {"host_cache": 20000}, "at least one page of 32 KiB"),
    ],
    ids=str,
)
async def test_what_cannot_be_split_is_refused_by_name(tiny, settings, cause):
    with pytest.raises(EngineError, match=cause):
        async with split_core(tiny, settings):
            pass


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enable_expert_parallel": True}, "needs a tp of 2"),
        (TP | {"enable_eplb": True}, "enable_eplb needs enable_expert_parallel"),
        (TP | {"expert_placement": "a.json"}, "expert_placement needs enable_expert_parallel"),
        (EP | {"eplb_config": {"step_interval": 5}}, "eplb_config needs enable_eplb"),
        (EP | {"enable_eplb": True, "eplb_config": {"window_size": 5}}, "window_size"),
    ],
    ids=str,
)
def test_settings_that_would_do_nothing_are_refused(settings, cause):
    with pytest.raises(EngineError, match=cause):
        make_config(model="m", **settings)
