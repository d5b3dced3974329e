"""Each native family computes what transformers does."""

import json

import pytest
import torch

from engine.models import families
from tests.models.checks import DOCUMENT, EXACT, check_chunks_decodes_and_the_disk, error, refusal
from tests.support.core import open_core
from tests.support.families import (
    FAMILIES,
    HYBRIDS,
    YARN,
    edit_config,
    edit_tensors,
    make_model,
    save,
)

LONGROPE = {"rope_type": "longrope", "short_factor": [1 + i / 8 for i in range(4)]}
LONGROPE |= {"long_factor": [2.0 + i for i in range(4)], "rope_theta": 100.0}
ON_EVERY_BACKEND = ("gemma3_text",)  # the others are slow, and tests/kernels has every kernel


def backends():
    for family in FAMILIES:
        yield family, "cpu"
        marks = () if family in ON_EVERY_BACKEND else pytest.mark.full
        yield from (pytest.param(family, kernels, marks=marks) for kernels in ("reference", "cuda"))


@pytest.mark.parametrize(("family", "kernels"), list(backends()))
async def test_through_chunks_decodes_and_the_disk(tmp_path, family, kernels):
    model = make_model(family)
    cold, warm = await check_chunks_decodes_and_the_disk(
        model, tmp_path, kernels, model_impl="native"
    )
    assert kernels != "cpu" or cold == warm


def test_every_family_has_a_tiny_model():
    assert families.FAMILIES.keys() - {*FAMILIES, *HYBRIDS} == {
        "kimi_k2",
        "qwen2_5_vl_text",
        "qwen3_vl_text",
        "qwen3_vl_moe_text",
        "sdar",
        "sdar_moe",
    }  # Kimi is below, and the others are in tests/multimodal and test_block_diffusion.py


@pytest.mark.parametrize(
    "changes",
    [{"q_lora_rank": None}, {"rope_interleave": False, "attention_bias": True, "n_group": 2}],
    ids=str,
)
async def test_other_shapes_of_deepseek(tmp_path, changes):
    model = make_model("deepseek_v3", **changes)
    async with open_core(save(model, tmp_path), **EXACT) as core:
        assert error(model, await core.generate(DOCUMENT)) < 0.001


async def test_kimi_k2_is_deepseek_v3_and_needs_none_of_its_code(tmp_path):
    rope = YARN | {"rope_theta": 5e4, "beta_fast": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    model = make_model("deepseek_v3", n_group=1, topk_group=1, rope_parameters=rope)
    code = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "absent.Code")
    edit_config(save(model, tmp_path), model_type="kimi_k2", auto_map=code)
    async with open_core(tmp_path, **EXACT) as core:
        assert error(model, await core.generate(DOCUMENT)) < 0.001


async def test_layers_that_only_draft_are_left_alone(tmp_path):
    model = make_model("deepseek_v3")
    edit_tensors(save(model, tmp_path), {"model.layers.2.enorm.weight": torch.ones(64)})
    async with open_core(tmp_path, hf_overrides={"num_nextn_predict_layers": 1}, **EXACT) as core:
        assert error(model, await core.generate(DOCUMENT)) < 0.001


def old_qwen(config):
    scaling = config.pop("rope_parameters")
    scaling["type"] = scaling.pop("rope_type")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}


def old_gemma(config):
    del config["rope_parameters"], config["layer_types"]
    config |= {"rope_local_base_freq": 100.0, "sliding_window_pattern": 2}
    config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(("family", "respell"), [("qwen3", old_qwen), ("gemma3_text", old_gemma)])
async def test_the_old_spelling_of_a_config_hits_the_pages_of_the_new(tmp_path, family, respell):
    folder, answers = save(make_model(family), tmp_path / "model"), []
    for _ in range(2):
        async with open_core(folder, disk_cache_dir=tmp_path / "pages") as core:
            answers.append(await core.generate(DOCUMENT))
        if len(answers) == 1:
            respell(config := json.loads((folder / "config.json").read_text()))
            (folder / "config.json").write_text(json.dumps(config))
    assert answers[0] == answers[1]
    assert answers[1].cached == {"disk": 48}


async def test_overrides_change_the_model_and_its_keys(tmp_path):
    folder = save(make_model("mistral"), tmp_path / "model")
    scaling = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
    changed = make_model("mistral", sliding_window=None, rope_parameters=dict(scaling))
    settings = EXACT | {"disk_cache_dir": tmp_path / "pages"}
    async with open_core(folder, **settings) as core:
        await core.generate(DOCUMENT)
    overrides = {"sliding_window": None, "rope_scaling": scaling}
    async with open_core(folder, hf_overrides=overrides, **settings) as core:
        answer = await core.generate(DOCUMENT)
        assert core.ready.result().max_model_len == 512
    assert answer.cached == {}
    assert error(changed, answer) < 0.001


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "deepseek_v3"])
async def test_routed_experts_are_reported_for_cached_tokens_too(tmp_path, family):
    model, reports, chosen = make_model(family), [], []
    async with open_core(save(model, tmp_path), **EXACT) as core:
        for _ in range(2):
            answer = await core.generate(DOCUMENT, 4, routed_experts=True)
            reports.append([t for output in answer.outputs for t in output.extra.routed_experts])
    for module in model.modules():
        if type(module).__name__.endswith("Experts"):
            module.register_forward_pre_hook(lambda _, args: chosen.append(args[1].sort().values))
    model(torch.tensor([DOCUMENT + answer.tokens[:-1]]))
    assert answer.cached == {"device": 48}
    assert reports[0] == reports[1]
    assert torch.equal(torch.tensor(reports[0]).sort().values, torch.stack(chosen, dim=1))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hf_overrides": {"num_hidden_layers": 10**6, "hidden_size": 2**16}}, "memory"),
        ({"hf_overrides": {"num_experts_per_tok": 5}}, "num_experts_per_tok"),
        ({"hf_overrides": {"n_routed_experts": 12}}, "mlp.gate.weight"),
        ({"hf_overrides": {"moe_intermediate_size": None}}, "moe_intermediate_size"),
        ({"kv_cache_dtype": "int8"}, "kv_cache_dtype"),
    ],
)
def test_what_cannot_be_loaded_is_named(tmp_path, settings, named):
    assert named in refusal(
        save(make_model("deepseek_v3"), tmp_path), model_impl="native", **settings
    )


NEWER, OLDER = {"rope_parameters": {"rope_theta": 1.0}}, {"rope_scaling": {"factor": 2.0}}


@pytest.mark.parametrize(
    ("config", "overrides", "named"),
    [
        (NEWER, {"rope_theta": 2.0}, "rope_theta in rope_parameters"),
        ({"text_config": NEWER}, {"rope_theta": 2.0}, "in text_config.rope_parameters"),
        ({"text_config": NEWER}, {"text_config": {"rope_theta": 2.0}}, "in rope_parameters"),
        ({"text_config": {"rope_scaling": None}}, OLDER, "rope_scaling in text_config"),
        (OLDER, {"rope_parameters": {"factor": 4.0}}, "has rope_scaling"),
    ],
)
def test_an_override_that_would_have_no_effect_is_refused(tmp_path, config, overrides, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert named in refusal(tmp_path, hf_overrides=overrides)
