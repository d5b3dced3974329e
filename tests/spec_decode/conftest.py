from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.worker.spec_decode import draft_model as small_model
from engine.worker.spec_decode import network_proposer
from engine.worker.spec_decode.assistant_proposer import AssistantProposer
from engine.worker.spec_decode.draft_length import DraftLengthPolicy
from engine.worker.spec_decode.head_proposer import HeadProposer
from engine.worker.spec_decode.network_proposer import NetworkProposer
from tests.support.families import make_model, save
from tests.support.models import save_tiny_model


@pytest.fixture
def eager(monkeypatch):
    """Draft up to four tokens wherever there are any, so that no test depends on a timing."""

    def allocate(self, acceptance_probs, rows, room):
        counts = {}
        for text, each in acceptance_probs.items():
            if count := min(len(each), 4, room - sum(counts.values())):
                counts[text] = count
        return counts

    monkeypatch.setattr(DraftLengthPolicy, "allocate", allocate)
    monkeypatch.setattr(small_model, "_PREFILL_SHARE", 1e9)
    monkeypatch.setattr(network_proposer, "MAX_PAGE_WAIT", 60)


@pytest.fixture(scope="session")
def near(tmp_path_factory):
    """The tiny model with a little noise, so that it is right about as often as not."""
    folder = save_tiny_model(tmp_path_factory.mktemp("near"))
    tensors = load_file(folder / "model.safetensors")
    noisy = {name: tensor + 0.004 * torch.randn_like(tensor) for name, tensor in tensors.items()}
    save_file(noisy, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A model with enough layers for an EAGLE-3 head to read three."""
    model = make_model("llama", num_hidden_layers=7)
    return SimpleNamespace(model=model, folder=save(model, tmp_path_factory.mktemp("deep")))


@pytest.fixture
def read(monkeypatch):
    """How many tokens the draft model reads in each of its steps."""
    counts, launch = [], NetworkProposer._launch

    def counting(self, round_):
        counts.append(sum(len(chunk.tokens) for _, chunk in round_))
        return launch(self, round_)

    monkeypatch.setattr(NetworkProposer, "_launch", counting)
    return counts


@pytest.fixture
def drafted(monkeypatch):
    """Each list of drafts that a head makes, with the tokens that it follows."""
    made = []

    def noting(draft):
        async def noted(self, counts):
            drafts = await draft(self, counts)
            made.extend((text.tokens.copy(), each) for text, each in drafts.items())
            return drafts

        return noted

    for kind in (HeadProposer, AssistantProposer):
        monkeypatch.setattr(kind, "draft", noting(kind.draft))
    return made
