"""The requests of the mixed run, good and bad."""

import itertools
import json
import random
from typing import NamedTuple

from benchmarks.soak.model import CONTEXT, words
from benchmarks.soak.protocols import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TGI, Json, Protocol

_DOCUMENTS = 12
_ANYWHERE: list[Json] = [
    {"temperature": 0, "ignore_eos": True},
    {"top_p": 0.9, "ignore_eos": True},
    {"top_k": 40, "frequency_penalty": 0.5},
    {"priority": 1},
]
_REGEX = "[a-z ]{40,80}"
_OURS: list[Json] = [
    *_ANYWHERE,
    {"stop": ["e", "zz"], "min_tokens": 4},
    {"structured_outputs": {"regex": _REGEX}},
]
_STYLES: dict[Protocol, list[Json]] = {
    COMPLETIONS: [*_OURS, {"n": 2}],
    CHAT: [*_OURS, {"n": 2}],
    RESPONSES: _OURS,
    MESSAGES: _OURS,
    TGI: [*_ANYWHERE, {"stop": ["zz"]}, {"grammar": {"type": "regex", "value": _REGEX}}],
}


class Good(NamedTuple):
    protocol: Protocol
    turns: list[str]
    """Each after the first continues from `previous_response_id`."""
    max_tokens: int
    settings: Json


class Bad(NamedTuple):
    route: str
    body: bytes
    status: int


def good_requests(dice: random.Random, count: int) -> list[Good]:
    """Seeded questions about a few documents, in each protocol and style by turns."""
    documents = [words(dice, dice.randrange(50, 250)) for _ in range(_DOCUMENTS)]
    kinds = [(protocol, style) for protocol, styles in _STYLES.items() for style in styles]
    requests = []
    for seed, (protocol, style) in zip(range(count), itertools.cycle(kinds)):
        turns = [dice.choice(documents) + words(dice, dice.randrange(2, 20))]
        if protocol is RESPONSES:
            turns.append(words(dice, dice.randrange(2, 20)))
        requests.append(Good(protocol, turns, dice.randrange(8, 96), style | {"seed": seed}))
    return requests


def _bad(status: int = 400, protocol: Protocol = COMPLETIONS, **body: object) -> Bad:
    return Bad(protocol.route, json.dumps(body).encode(), status)


BAD_REQUESTS = [
    Bad(COMPLETIONS.route, b'{"prompt": "cut sh', 400),
    Bad(COMPLETIONS.route, b"\xff\xfe", 400),
    Bad(CHAT.route, b"[" * 10_000, 400),
    _bad(prompt=""),
    _bad(prompt=[10**9]),
    _bad(prompt=" a" * 2 * CONTEXT, stream=True),
    _bad(prompt="a", temperature=-1),
    _bad(prompt="a", n=10**6),
    _bad(prompt="a", temprature=1),  # an unknown field is ignored, but a misspelling is not
    _bad(prompt="a", structured_outputs={"regex": "("}),
    _bad(protocol=CHAT, messages="not a list"),
    _bad(404, prompt="a", model="no such model"),
    _bad(protocol=RESPONSES, input="a", previous_response_id="resp_never_made"),
    _bad(protocol=MESSAGES, messages=[], max_tokens=1),
    _bad(422, TGI, inputs="a", parameters={"top_p": 2}),
    Bad("/v1/no_such_route", b"{}", 404),
]
