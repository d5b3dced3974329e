"""Models that run transformers' code give, when split, what they give on one device."""

import asyncio

import pytest
from transformers import AutoModel, AutoModelForSequenceClassification
from transformers.models.olmo2 import Olmo2Config
from transformers.models.phi import modeling_phi

from engine import EngineError
from engine.protocol import messages as m
from tests.distributed.layouts import CP, DP, EP, PP, SP, TP, split_core
from tests.distributed.test_processes import ranks_among
from tests.models.test_transformers_backend import MODELS, MORE_MODELS, make
from tests.replicas.calls import Stream, serve
from tests.support.adapters import save_lora
from tests.support.families import save
from tests.support.models import logprob_error, prompt

DOCUMENT = prompt(100)
full = pytest.mark.full
FAMILIES = [*MODELS, *MORE_MODELS, "ministral3", "phi3"]
CASES = [("gpt2", TP | PP)]
SWEEP = [(family, layout) for family in FAMILIES for layout in (TP, PP)]
SWEEP += [("qwen2_moe", EP | PP), ("granitemoe", EP), ("gpt_neox", {"tp": 4})]
SWEEP += [("starcoder2", {"tp": 3})]  # two KV heads, of which one is shared


def core_of(folder, layout, **settings):
    return split_core(folder, layout, model_impl="transformers", **settings)


@pytest.mark.parametrize(
    ("family", "layout"),
    CASES + [pytest.param(*case, marks=full) for case in SWEEP],
    ids=str,
)
@pytest.mark.usefixtures("ranks")
async def test_a_split_model_is_right_and_hits_after_a_restart(tmp_path, family, layout):
    model = make(family)
    folder, answers = save(model, tmp_path / "model"), []
    for _ in range(2):
        settings = {"disk_cache_dir": tmp_path / "pages", "max_num_batched_tokens": 48}
        async with core_of(folder, layout, **settings) as core:
            both = core.generate(DOCUMENT, 4), core.generate(prompt(9, 1), 4)
            answers.append((await asyncio.gather(*both))[0])
            await core.settle()
    assert [answer.cached for answer in answers] == [{}, {"disk": 96}]
    assert max(logprob_error(model, DOCUMENT, answer) for answer in answers) < 0.001


@full
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("ranks")
async def test_the_host_and_remote_tiers_hit(tmp_path, family):
    model = make(family)
    folder, remote = save(model, tmp_path / "model"), (tmp_path / "remote").as_uri()
    (tmp_path / "remote").mkdir()
    tiers = {"host_cache": "8MiB", "disk_cache_dir": tmp_path / "pages", "remote_cache": remote}
    async with core_of(folder, TP | PP, device_cache_tokens=256, **tiers) as core:
        for tokens in (DOCUMENT, prompt(250, 1), prompt(250, 2)):  # which fill the devices
            await core.generate(tokens, 1)
            await core.settle()
        answers = [await core.generate(DOCUMENT, 3)]
    tiers["disk_cache_dir"] = tmp_path / "other pages"
    async with core_of(folder, TP | PP, **tiers) as core:
        answers.append(await core.generate(DOCUMENT, 3))
    assert [answer.cached for answer in answers] == [{"host": 96}, {"remote": 96}]
    assert max(logprob_error(model, DOCUMENT, answer) for answer in answers) < 0.001


@full
@pytest.mark.parametrize("family", ["gpt2", "olmo2", "qwen2_moe"])
async def test_adapters_and_updates_reach_every_shard(tmp_path, family, ranks):
    wide = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}  # packing pads
    old, new = (make(family, seed=seed, **wide) for seed in (0, 1))
    names = {name.rpartition(".")[2] for name, _ in old.named_modules()}
    targets = names & {"c_attn", "c_fc", "c_proj", "q_proj", "k_proj", "o_proj"}
    adapted = save_lora(old, tmp_path / "lora", target_modules=sorted(targets))
    async with core_of(save(new, tmp_path / "new"), {}) as core:
        digest = core.ready.result().weights
    async with core_of(save(old, tmp_path / "old"), TP | PP) as core:
        answer = await core.generate(
            DOCUMENT, 3, adapter=await core.load_adapter(tmp_path / "lora")
        )
        assert logprob_error(adapted, DOCUMENT, answer) < 0.001
        assert (await core.command(m.LoadWeights(str(tmp_path / "new")))).weights == digest
        assert logprob_error(new, DOCUMENT, await core.generate(DOCUMENT, 3)) < 0.001
    whole = (tmp_path / "old/model.safetensors").stat().st_size
    for each in ranks:
        assert sum(x.nbytes for x in each.rank.worker.loaded.runner.loader.tensors) < 0.45 * whole


@full
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"quantization": "int8"}),
        ("qwen2_moe", {"quantization": "fp8"}),
        ("granitemoe", {"quantization": "int8"}),
        ("phi", {"load_format": "dummy"}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("ranks")
async def test_quantized_and_random_weights_are_those_of_one_device(tmp_path, family, settings):
    folder, answers = save(make(family), tmp_path), []
    for layout in ({}, TP | PP):
        async with core_of(folder, layout, **settings) as core:
            answers.append(await core.generate(DOCUMENT, 4))
    assert answers[1].logprobs == pytest.approx(answers[0].logprobs, abs=0.001)


@full
@pytest.mark.parametrize("kind", [AutoModel, AutoModelForSequenceClassification])
@pytest.mark.usefixtures("ranks")
async def test_embeddings_and_scores(tmp_path, kind):
    folder, answers = save(make("gpt2", kind), tmp_path), []
    for layout in ({}, TP | PP):
        async with core_of(folder, layout) as core:
            answer = await core.generate(DOCUMENT, 1, pooled=True)
        answers.append(answer.outputs[0].extra.pooled)
    assert answers[1] == pytest.approx(answers[0], abs=0.001)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        (CP, "cp needs a native model"),
        (SP, "enable_sequence_parallel needs a native model"),
        (DP, "enable_dp_attention needs a native model"),
        pytest.param({"tp": 5}, "tp 5 is more than the model's 4 attention heads", marks=full),
        ({"pp": 3}, "pp 3 is more than the model's 2 layers"),
    ],
    ids=str,
)
@pytest.mark.usefixtures("ranks")
async def test_what_cannot_be_split_is_refused_by_name(tmp_path, layout, cause):
    with pytest.raises(EngineError, match=cause):
        async with core_of(save(make("qwen2_moe"), tmp_path), layout):
            pass


@pytest.mark.usefixtures("ranks")
async def test_a_wrong_plan_fails_the_check_at_start(tmp_path, monkeypatch):
    """OLMo 2 normalizes its queries over all heads, so a rank needs the others' too."""
    plan = dict.fromkeys(Olmo2Config.base_model_tp_plan, "colwise")
    monkeypatch.setattr(Olmo2Config, "base_model_tp_plan", plan)
    with pytest.raises(EngineError, match=r"olmo2.*cannot be split by this tp and pp"):
        async with core_of(save(make("olmo2"), tmp_path), TP):
            pass


@full
@pytest.mark.usefixtures("ranks")
async def test_code_that_reaches_across_stages_fails_the_check_at_start(tmp_path, monkeypatch):
    folder, forward = save(make("phi"), tmp_path), modeling_phi.PhiModel.forward

    def with_a_long_skip(body, input_ids, **more):
        output = forward(body, input_ids, **more)
        output.last_hidden_state = output.last_hidden_state + 9 * body.embed_tokens(input_ids)
        return output

    monkeypatch.setattr(modeling_phi.PhiModel, "forward", with_a_long_skip)
    async with core_of(folder, {}):
        pass
    with pytest.raises(EngineError, match=r"phi.*cannot be split by this tp and pp"):
        async with core_of(folder, PP):
            pass


@full
def test_a_split_model_compiles(tmp_path):
    folder, replies = save(make("gpt2"), tmp_path), []
    for settings in ({}, TP | PP | {"compile": True}):
        with serve(folder, **settings) as server:
            replies.append(Stream(server, DOCUMENT).finish().logprobs)
    assert replies[1] == pytest.approx(replies[0], abs=0.001)


@full
@pytest.mark.parametrize(("family", "layout"), [("gpt2", TP), ("qwen2_moe", PP)], ids=str)
def test_a_server_outlives_a_rank(tmp_path, family, layout):
    folder = save(make(family), tmp_path / "model")
    with serve(folder, **layout, disk_cache="256MiB", disk_cache_dir=tmp_path / "pages") as server:
        cold = Stream(server, DOCUMENT, 150).finish()
        assert Stream(server, prompt(100, 2), 2).finish().cached == {}
        server.settle()
        stream = Stream(server, DOCUMENT, 150)
        ranks_among(server.processes)[0].kill()
        assert stream.finish().logprobs == pytest.approx(cold.logprobs, abs=0.001)
        assert Stream(server, prompt(100, 2), 2).finish().cached == {"disk": 96}
        assert server.stats()["core_restarts"] == 1
        assert "Traceback" not in server.log
