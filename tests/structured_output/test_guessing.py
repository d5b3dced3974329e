"""A grammar tells much of how a reply goes on."""

import json
import random

import pytest

from engine.frontend.tokenizer import Tokenizer
from engine.models.files import locate
from engine.protocol.core_request import LogitsParams
from engine.structured_output import guessing
from engine.structured_output.declared_keys import declared_keys
from engine.worker.spec_decode.draft_length import DraftLengthPolicy
from engine.worker.spec_decode.ngram import NgramProposer
from tests.structured_output.bench import Bench
from tests.support.core import open_core
from tests.support.models import DISTILGPT2, EOS, VOCABULARY, prompt


def closed(**properties):
    limits = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **limits}


ORDER = closed(
    order_id={"type": "integer"},
    status={"enum": ["pending", "paid"]},
    item={"$ref": "#/$defs/Item"},
) | {"$defs": {"Item": closed(name={"type": "string"}, count={"type": "integer"})}}


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr(guessing, "MAX_SECONDS", 60)


def guess(bench, compiled, text):
    tokens = [bench.texts.index(bytes([byte])) for byte in text.encode()]
    matcher = bench.after(compiled, tokens)
    allowed = bench.allowed(matcher)
    guessed = bench.grammars.guesser(matcher, compiled).guess(tokens)
    assert bench.allowed(matcher) == allowed
    return b"".join(bench.texts[token] for token in guessed).decode()


@pytest.mark.parametrize(
    ("spec", "text", "expected"),
    [
        ({"regex": r"[ab]-total: \d"}, "a", "-total: "),
        ({"regex": r"[ab]-total: \d"}, "", ""),
        ({"choice": ["positive", "negative"]}, "n", "egative"),
        ({"json": ORDER}, '{"', 'order_id": '),
        ({"json": ORDER}, '{"order_id": 5,', ' "status": "p'),
        ({"json": ORDER}, '{"order_id":5,"status":"pa', 'id","item":{"name":"'),
        (
            {"json": ORDER},
            '{\n  "order_id": 5,\n  "status": "pe',
            'nding",\n  "item": {\n    "name": "',
        ),
        ({"json": ORDER}, '{"item": {"name": "a, b', ""),
    ],
)
def test_what_is_forced_or_customary_is_guessed(bench, spec, text, expected):
    assert guess(bench, bench.compile(**spec), text) == expected


def test_keys_follow_references_however_many():
    chain = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(5000)}
    schema = closed(a={"$ref": "#/$defs/0"}, é={"$ref": "#"})
    schema["$defs"] = chain | {"5000": closed(properties={})}
    assert declared_keys(schema) == ['"a"', '"properties"', '"é"']


def test_guessing_leaves_no_trace_in_a_matcher(bench):
    compiled, dice = bench.compile(json=ORDER), random.Random(0)
    for _ in range(5):
        plain, used, reply = bench.grammars.matcher(compiled), bench.grammars.matcher(compiled), []
        guesser = bench.grammars.guesser(used, compiled)
        while len(reply) < 80 and bench.end not in reply:
            guesser.guess(reply)
            assert bench.allowed(used) == bench.allowed(plain)
            reply.append(dice.choice(bench.allowed(plain)))
            assert plain.accept(reply[-1]) and used.accept(reply[-1])


def test_a_real_tokenizers_json_takes_half_the_steps():
    tokenizer = Tokenizer(locate(DISTILGPT2, weights=False))
    bench = Bench(tokenizer.vocabulary(tokenizer.size, {50256}))
    order = {"order_id": 7, "status": "pending", "item": {"name": "lock", "count": 2}}
    reply, compiled = tokenizer.encode(json.dumps(order)), bench.compile(json=ORDER)
    matcher, done, steps = bench.grammars.matcher(compiled), 0, 0
    guesser = bench.grammars.guesser(matcher, compiled)
    while done < len(reply):
        steps += 1
        for guessed, token in zip([*guesser.guess(reply[:done]), -1], reply[done:], strict=False):
            done += matcher.accept(token)
            if guessed != token:
                break
    assert steps <= len(reply) / 2


async def test_forced_tokens_cost_no_step_and_change_no_bit(tiny, monkeypatch):
    def allocate(self, probs, rows, room):
        return {seq: len(each) for seq, each in probs.items() if each}

    monkeypatch.setattr(DraftLengthPolicy, "allocate", allocate)
    monkeypatch.setattr(NgramProposer, "acceptance_probs", lambda *_: [])
    bench = Bench(vocabulary := Tokenizer(tiny).vocabulary(VOCABULARY, {EOS}))
    grammar = bench.compile(regex=r"[a-z]{3} is the first, [a-z]{3} is next, and [a-z]{3}")
    options = {"logits_params": LogitsParams(grammars=grammar, vocabulary=vocabulary)}
    answers = []
    for speculate in ("off", "ngram"):
        async with open_core(tiny, speculate=speculate) as core:
            answers.append(await core.generate(prompt(9), 60, end_tokens=[EOS], **options))
            stats = await core.settle()
    assert answers[0] == answers[1]
    assert stats.accepted_tokens == stats.drafted_tokens >= 24
