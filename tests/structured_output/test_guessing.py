"""A grammar tells much of how a reply goes on."""

import json
import random
from math import inf
from types import SimpleNamespace

import pytest

from engine.frontend.tokenizer import Tokenizer
from engine.models.files import locate
from engine.protocol.core_request import CoreRequest, LogitsParams
from engine.structured_output.declared_keys import declared_keys
from engine.worker.spec_decode import grammar
from engine.worker.spec_decode.draft_length import DraftLengthPolicy
from engine.worker.spec_decode.ngram import NgramProposer
from engine.worker.spec_decode.proposer import DraftContext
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


def guess(bench, compiled, text):
    tokens = [bench.texts.index(bytes([byte])) for byte in text.encode()]
    guessed = bench.grammars.guesser(compiled).guess(tokens, inf)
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


def test_a_guesser_that_follows_a_reply_guesses_as_a_new_one_would(bench):
    compiled, dice = bench.compile(json=ORDER), random.Random(0)
    for _ in range(5):
        matcher, guesser, reply = (
            bench.grammars.matcher(compiled),
            bench.grammars.guesser(compiled),
            [],
        )
        while len(reply) < 80 and bench.end not in reply:
            assert guesser.guess(reply, inf) == bench.grammars.guesser(compiled).guess(reply, inf)
            reply.append(dice.choice(bench.allowed(matcher)))
            assert matcher.accept(reply[-1])


async def test_a_steps_guesses_share_one_budget_and_a_slow_grammar_gets_no_more(monkeypatch):
    clock, proposer = SimpleNamespace(now=0), grammar.GrammarProposer()
    monkeypatch.setattr(grammar, "time", SimpleNamespace(thread_time=lambda: clock.now))

    def add(seconds):
        def guess(reply, deadline):
            clock.now += seconds
            return [1]

        seq = DraftContext(CoreRequest(max_tokens=9), [0, 0], 10)
        proposer.add_request(seq, SimpleNamespace(guess=guess))
        return seq

    async def step():
        for seq in seqs:
            seq.tokens.append(1)
        await proposer.draft({})
        return [len(proposer.acceptance_probs(seq, 4)) for seq in seqs]

    seqs = [add(1), *(add(0.0015) for _ in range(3))]
    assert [await step(), await step()] == [[0, 0, 0, 0], [0, 1, 1, 0]]


def test_a_real_tokenizers_json_takes_half_the_steps():
    tokenizer = Tokenizer(locate(DISTILGPT2, weights=False))
    bench = Bench(tokenizer.vocabulary(tokenizer.size, {50256}))
    order = {"order_id": 7, "status": "pending", "item": {"name": "lock", "count": 2}}
    reply, compiled = tokenizer.encode(json.dumps(order)), bench.compile(json=ORDER)
    guesser, done, steps = bench.grammars.guesser(compiled), 0, 0
    while done < len(reply):
        steps += 1
        guesses = [*guesser.guess(reply[:done], inf), -1]
        for guessed, token in zip(guesses, reply[done:], strict=False):
            done += 1
            if guessed != token:
                break
    assert steps <= len(reply) / 2


async def test_forced_tokens_cost_no_step_and_change_no_bit(tiny, monkeypatch):
    def allocate(self, probs, rows, room):
        return {seq: len(each) for seq, each in probs.items() if each}

    monkeypatch.setattr(DraftLengthPolicy, "allocate", allocate)
    for limit in ("_STEP_SECONDS", "_SLOW_SECONDS"):
        monkeypatch.setattr(grammar, limit, inf)
    monkeypatch.setattr(NgramProposer, "acceptance_probs", lambda *_: [])
    bench = Bench(vocabulary := Tokenizer(tiny).vocabulary(VOCABULARY, {EOS}))
    compiled = bench.compile(regex=r"[a-z]{3} is the first, [a-z]{3} is next, and [a-z]{3}")
    options = {"logits_params": LogitsParams(grammars=compiled, vocabulary=vocabulary)}
    answers = []
    for speculate in ("off", "ngram"):
        async with open_core(tiny, speculate=speculate) as core:
            answers.append(await core.generate(prompt(9), 60, end_tokens=[EOS], **options))
            stats = await core.settle()
    assert answers[0] == answers[1]
    assert stats.accepted_tokens == stats.drafted_tokens >= 24
