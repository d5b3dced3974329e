"""The multi-token-prediction head, whose drafts must be those of transformers' own."""

import asyncio

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from engine.protocol import messages as m
from engine.worker.spec_decode.head_proposer import HeadProposer
from tests.support.core import open_core
from tests.support.families import edit_tensors, make_model, save
from tests.support.models import logprob_error, prompt

pytestmark = pytest.mark.usefixtures("eager")


class Reference:
    """A model with further layers, saved as two and the modules of a head."""

    def __init__(self, folder, family="deepseek_v3", modules=1):
        self.folder, self.modules = folder, []
        whole = make_model(family, num_hidden_layers=2 + modules)
        config, tensors = whole.config, load_file(save(whole, folder) / "model.safetensors")
        for index, layer in enumerate(whole.model.layers[2:], 2):
            module, head = MtpLayer(config, type(layer), type(whole.model.norm), index), {}
            module.mtp_block = layer
            for name in ("enorm", "hnorm", "post_norm", "eh_proj"):
                weight = getattr(module, name).weight.data
                weight.uniform_(0.5, 1.5) if "norm" in name else weight.normal_(0, 0.15)
                head[name.replace("post_", "shared_head.")] = weight
            head["embed_tokens"] = tensors["model.embed_tokens.weight"].clone()
            head["shared_head.head"] = tensors["lm_head.weight"].clone()
            tensors |= {f"model.layers.{index}.{name}.weight": t for name, t in head.items()}
            self.modules.append(module)
        save_file(tensors, folder / "model.safetensors")
        del whole.model.layers[2:]
        config.num_hidden_layers, config.num_nextn_predict_layers = 2, modules
        for name in vars(config).keys() & {"layer_types", "mlp_layer_types"}:
            setattr(config, name, getattr(config, name)[:2])
        config.save_pretrained(folder)
        self.model = whole

    @torch.no_grad()
    def check(self, tokens, drafts):
        """Each draft is the head's first choice, or as good as. The last module repeats."""
        body, (module, *later) = self.model.model, self.modules
        states = body(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        tokens = tokens[1:]
        for draft in drafts:
            positions = torch.arange(len(tokens))[None] + 1
            mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
            if hasattr(self.model.config, "index_topk"):  # an indexer takes counts of tokens
                mask = torch.arange(len(tokens) + 1, dtype=torch.int32)[None]
            embedded = body.embed_tokens(torch.tensor([tokens]))
            turn = body.rotary_emb(embedded, positions)
            outputs = module(embedded, states, turn, mask, positions, None)
            logits = self.model.lm_head(outputs)[0, -1]
            assert logits[draft] > logits.max() - 1e-3
            if later:
                states, tokens, module = outputs, [*tokens[1:], draft], later.pop(0)
            else:
                states, tokens = torch.cat([states, outputs[:, -1:]], 1), [*tokens, draft]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("mtp"))


SETTINGS = {"dtype": "float32", "max_num_batched_tokens": 32}


async def test_its_drafts_are_the_heads_and_change_no_reply(reference, drafted):
    plain = {"max_tokens": 9, "routed_experts": True}
    requests = [(prompt(50), plain), (prompt(7, seed=1), {"max_tokens": 8})]
    async with open_core(reference.folder, **SETTINGS) as core:
        expected = [await core.generate(p, **options) for p, options in requests]
    async with open_core(reference.folder, speculate="mtp", **SETTINGS) as core:
        answers = await asyncio.gather(*(core.generate(p, **options) for p, options in requests))
    assert answers == expected
    assert [o.extra for o in answers[0].outputs] == [o.extra for o in expected[0].outputs]
    assert len(drafted) >= 10 and max(len(drafts) for _, drafts in drafted) == 4
    for tokens, drafts in drafted:
        reference.check(tokens, drafts)


async def test_a_head_with_sparse_attention_has_an_indexer_of_its_own(tmp_path, drafted):
    reference = Reference(tmp_path, "deepseek_v32")
    async with open_core(tmp_path, **SETTINGS) as core:
        expected = await core.generate(prompt(50), 6)
    async with open_core(tmp_path, speculate="mtp", **SETTINGS) as core:
        assert await core.generate(prompt(50), 6) == expected
    assert drafted
    for tokens, drafts in drafted:
        reference.check(tokens, drafts)


@pytest.mark.full
@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite"])
async def test_glm_has_such_a_head(tmp_path, family, drafted):
    reference = Reference(tmp_path, family)
    async with open_core(tmp_path, speculate="mtp", **SETTINGS) as core:
        answer = await core.generate(prompt(50), 9)
    assert logprob_error(reference.model, prompt(50), answer) < 0.001
    assert drafted
    for tokens, drafts in drafted:
        reference.check(tokens, drafts)


@pytest.mark.parametrize("modules", [3, pytest.param(1, marks=pytest.mark.full)])
async def test_it_goes_on_rightly_from_accepted_drafts(tmp_path, monkeypatch, modules):
    """A random head is rarely right, so the model is given its own tokens to check instead."""
    reference = Reference(tmp_path, modules=modules)
    async with open_core(reference.folder, **SETTINGS) as core:
        expected = await core.generate(prompt(20), 24, routed_experts=True)
    whole, made, draft = prompt(20) + expected.tokens, [], HeadProposer.draft

    async def knowing(self, counts):
        drafts = await draft(self, counts)
        made.extend((text.tokens.copy(), each) for text, each in drafts.items())
        return {t: [*whole[len(t.tokens) :][:2], 0][: len(each)] for t, each in drafts.items()}

    monkeypatch.setattr(HeadProposer, "draft", knowing)
    async with open_core(reference.folder, speculate="mtp", **SETTINGS) as core:
        answer = await core.generate(prompt(20), 24, routed_experts=True)
        assert (await core.settle()).accepted_tokens > 10
    assert answer == expected
    assert [o.extra for o in answer.outputs] == [o.extra for o in expected.outputs]
    for tokens, drafts in made:
        reference.check(tokens, drafts)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
async def test_after_a_hit_it_still_sees_every_token_and_it_wakes(reference, drafted, kernels):
    async with open_core(reference.folder, speculate="mtp", kernels=kernels, **SETTINGS) as core:
        await core.command(m.Sleep())
        await core.command(m.Wake())
        await core.generate(prompt(40), 1)
        assert (await core.generate(prompt(40), 7)).cached == {"device": 32}
    assert drafted
    for tokens, drafts in drafted:
        reference.check(tokens, drafts)


@pytest.mark.full
async def test_only_the_first_module_is_in_the_models_keys(tmp_path):
    folder, roots = Reference(tmp_path, modules=2).folder, []
    for changed in ([], ["model.layers.3.enorm.weight"], ["model.layers.2.enorm.weight"]):
        edit_tensors(folder, {name: torch.ones(64) for name in changed})
        async with open_core(folder, speculate="mtp") as core:
            roots.append(core.ready.result().root)
    assert roots[0] == roots[1] != roots[2]
