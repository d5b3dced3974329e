"""Gemma 4's assistant, whose drafts must be those of transformers' own."""

import asyncio

import pytest
import torch
from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM

from engine.protocol import messages as m
from tests.distributed.conftest import ranks  # noqa: F401
from tests.distributed.layouts import CP, DP, PP, TP
from tests.spec_decode.test_draft_model import refusal
from tests.support.core import open_core
from tests.support.families import COMMON, FAMILIES, make_model, save
from tests.support.models import prompt

pytestmark = pytest.mark.usefixtures("eager", "ranks")

full = pytest.mark.full
OWN = {"hidden_size": 32, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
OWN |= {"layer_types": ["sliding_attention", "full_attention"], "model_type": "gemma4_text"}
OWN |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
OWN |= {"enable_moe_block": False, "use_double_wide_mlp": False}


def make_assistant(ordered, **changes):
    config = Gemma4AssistantConfig(
        text_config=COMMON | FAMILIES["gemma4_text"] | OWN | changes,
        backbone_hidden_size=64,
        use_ordered_embeddings=ordered,
        num_centroids=37,
        centroid_intermediate_top_k=3,
    )
    assistant = Gemma4AssistantForCausalLM(config).eval()
    for name, tensor in assistant.state_dict().items():
        if "ordering" in name:
            tensor.copy_(torch.randperm(len(tensor)))
        else:
            tensor.uniform_(0.5, 1.5) if tensor.ndim == 1 else tensor.normal_(0, 0.15)
    return assistant


@torch.no_grad()
def check(model, assistant, tokens, drafts):
    output = model.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
    states, shared = output.last_hidden_state[:, -1:], dict(output.shared_kv_states)
    window = model.config.sliding_window  # as its cache would keep
    shared["sliding_attention"] = [each[:, :, -window:] for each in shared["sliding_attention"]]
    for token, draft in zip([tokens[-1], *drafts], drafts, strict=False):
        output = assistant(
            inputs_embeds=torch.cat([model.model.embed_tokens(torch.tensor([[token]])), states], 2),
            position_ids=torch.tensor([[len(tokens) - 1]]),
            shared_kv_states=shared,
        )
        assert output.logits[0, 0, draft] > output.logits.max() - 1e-3
        states = output.last_hidden_state


@pytest.mark.parametrize(
    ("ordered", "layout"),
    [
        (True, {}),
        pytest.param(False, {}, marks=full),
        *(pytest.param(True, layout, marks=full) for layout in (PP, TP, TP | PP, CP, DP)),
    ],
    ids=str,
)
async def test_its_drafts_are_the_assistants_also_after_a_hit(tmp_path, drafted, ordered, layout):
    model, assistant, answers = make_model("gemma4_text"), make_assistant(ordered), []
    assistant.save_pretrained(tmp_path / "assistant")
    folder, settings = save(model, tmp_path / "model"), layout | {"dtype": "float32"}
    for speculate in ("off", tmp_path / "assistant"):
        async with open_core(folder, speculate=speculate, max_num_seqs=2, **settings) as core:
            await core.command(m.Sleep())
            await core.command(m.Wake())
            await core.generate(prompt(50), 1)
            answers.append(await asyncio.gather(*(core.generate(prompt(n), 7) for n in (50, 5))))
    assert (answers[1], answers[1][0].cached) == (
        answers[0],
        {"device": 32 if "cp" in layout else 48},
    )
    assert max(len(drafts) for _, drafts in drafted) >= 3
    for tokens, drafts in drafted:
        check(model, assistant, tokens, drafts)


@full
async def test_what_it_cannot_draft_for_is_refused(tiny, tmp_path):
    folder, head = save(make_model("gemma4_text"), tmp_path / "model"), tmp_path / "assistant"
    make_assistant(False, head_dim=32).save_pretrained(head)
    assert "a model with other sizes" in await refusal(folder, speculate=head)
    assert "only for a native Gemma 4" in await refusal(tiny, speculate=head)
    assert "name its assistant" in await refusal(folder, speculate="mtp")
