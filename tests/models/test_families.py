"""Each native family computes what transformers does."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import EngineError
from tests.support.core import open_core
from tests.support.families import FAMILIES, make_model, save
from tests.support.models import logprob_error, prompt

DOCUMENT = prompt(53)
EXACT = {"dtype": "float32", "max_num_batched_tokens": 24, "max_num_seqs": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1 + i / 8 for i in range(4)]}
LONGROPE |= {"long_factor": [2.0 + i for i in range(4)], "rope_theta": 100.0}
INTERPRETED = ("gemma3_text", "deepseek_v3")  # between them, they use nearly every kernel


def error(model, answer, tokens=DOCUMENT):
    return logprob_error(model, tokens, answer)


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def backends():
    for family in FAMILIES:
        yield from ((family, kernels) for kernels in ("cpu", "reference"))
        yield pytest.param(family, "cuda", marks=() if family in INTERPRETED else pytest.mark.full)


@pytest.mark.parametrize(("family", "kernels"), list(backends()))
async def test_through_chunks_decodes_and_the_disk(tmp_path, family, kernels):
    model = make_model(family)
    settings = EXACT | {"kernels": kernels, "disk_cache_dir": tmp_path / "pages"}
    if kernels == "cuda" and torch.cuda.is_available():
        settings["device"] = "cuda"
    folder, answers = save(model, tmp_path / "model"), []
    for _ in range(2):
        async with open_core(folder, **settings) as core:
            answers.append(await core.generate(DOCUMENT, 2 if kernels == "cuda" else 8))
    assert [answer.cached for answer in answers] == [{}, {"disk": 48}]
    assert max(error(model, answer) for answer in answers) < 0.001
    assert kernels != "cpu" or answers[0] == answers[1]


@pytest.mark.parametrize(
    "changes",
    [{"q_lora_rank": None}, {"rope_interleave": False, "attention_bias": True, "n_group": 2}],
    ids=str,
)
async def test_other_shapes_of_deepseek(tmp_path, changes):
    model = make_model("deepseek_v3", **changes)
    async with open_core(save(model, tmp_path), **EXACT) as core:
        assert error(model, await core.generate(DOCUMENT)) < 0.001


async def test_layers_that_only_draft_are_left_alone(tmp_path):
    model = make_model("deepseek_v3")
    path = save(model, tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"model.layers.2.enorm.weight": torch.ones(64)}, path)
    async with open_core(tmp_path, hf_overrides={"num_nextn_predict_layers": 1}, **EXACT) as core:
        assert error(model, await core.generate(DOCUMENT)) < 0.001


async def test_longrope_is_settled_by_the_length_served_and_shares_no_pages(tmp_path):
    model = make_model("phi3", rope_parameters=dict(LONGROPE), original_max_position_embeddings=64)
    folder, long = save(model, tmp_path / "model"), DOCUMENT + prompt(30, seed=1)
    settings = EXACT | {"disk_cache_dir": tmp_path / "pages"}
    async with open_core(folder, max_model_len=64, **settings) as core:
        assert error(model, await core.generate(DOCUMENT, 8)) < 0.001
    async with open_core(folder, **settings) as core:
        answer = await core.generate(long)
    assert answer.cached == {}
    assert error(model, answer, long) < 0.001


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
            edit_config(folder, respell)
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
async def test_what_cannot_be_loaded_is_named(tmp_path, settings, named):
    folder = save(make_model("deepseek_v3"), tmp_path)
    with pytest.raises(EngineError, match=named):
        async with open_core(folder, model_impl="native", **settings):
            pass
