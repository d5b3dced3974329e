import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

from engine.errors import InvalidRequest
from engine.frontend.chat.control_tokens import ControlTokens
from engine.frontend.chat.token_cache import CacheScope, TokenCache
from tests.chat.families import jinja, prepare, says, tokenizer
from tests.support.models import smollm


def awkward_tokenizer():
    """Its control tokens swallow spaces and overlap, and only a text's start gets a space."""
    pieces = ["?", "▁", "a", "b", "<", ">", "\n", "▁a", "ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    made = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], unk_token="?"))
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    spaced = [AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True)]
    made.add_special_tokens([*spaced, "<s>", "<a>"])
    made.add_tokens([AddedToken("b<a", normalized=False)])
    return made


@pytest.mark.parametrize("real", [False, True])
def test_cached_segments_add_up_to_the_tokens_of_the_whole(real):
    backend = awkward_tokenizer()
    if real:
        backend = AutoTokenizer.from_pretrained(smollm(weights=False)).backend_tokenizer
    controls, rng = ControlTokens(backend, ""), random.Random(0)
    cache = TokenCache(controls, capacity=20_000)
    words = [*controls.added[:5], *"ab <>\né", "  "]
    words += map(controls.hide, controls.added[:2] if real else [])
    for _ in range(300):
        text = "".join(rng.choices(words, k=rng.randrange(12)))
        assert cache.encode(text, CacheScope()) == controls.encode(text), text


def test_only_new_text_is_tokenized_within_a_salt_and_only_if_it_may_be_stored(monkeypatch):
    controls, encoded = ControlTokens(tokenizer().backend_tokenizer, ""), []
    encode, cache = controls.encode, TokenCache(controls, capacity=4000)
    monkeypatch.setattr(controls, "encode", lambda text: encoded.append(text) or encode(text))

    def work(text, *scope):
        encoded.clear()
        cache.encode(text, CacheScope(*scope))
        return "".join(encoded)

    assert work("<turn>a") == "<turn>a"
    assert work("<turn>a<turn>b") == "<turn>b"
    assert work("<turn>a", "None") == "<turn>a"
    assert [work("<turn>c", None, False), work("<turn>c")] == ["<turn>c"] * 2
    work("x" * 900)
    assert work("<turn>a") == "<turn>a"
    cache.clear()
    assert work("<turn>a") == "<turn>a"
    cache.fit(device_cache_tokens=4)  # room for one segment
    assert [work(f"<turn>{letter}") for letter in "aaba"] == ["<turn>a", "", "<turn>b", "<turn>a"]


def long_chat():
    roles = ["user", "assistant"] * 30 + ["user"]
    return [says(role, f"text{index}x") for index, role in enumerate(roles)]


def test_a_message_that_is_dropped_from_the_middle_of_a_long_chat_is_named():
    source = jinja().replace("{{ m.content }}", "{{ m.content if loop.index0 != 30 }}")
    with pytest.raises(InvalidRequest, match=r"messages\[30\]"):
        prepare(source, long_chat())


def test_a_rare_kind_of_turn_in_a_long_chat_is_checked():
    shown = "{{ m.content if m.role != 'system' or loop.index0 < 5 }}"
    messages = long_chat()
    messages.insert(30, says("system", "!?"))
    assert "user: !?<turn>" in prepare(jinja().replace("{{ m.content }}", shown), messages).text
