"""A seeded covering array: a few cases that between them have every pair that should work."""

import random
from itertools import combinations
from typing import NamedTuple

from tests.compatibility import rules
from tests.compatibility.rules import CHECKPOINTS, DEVICES, MODEL_TRAITS, NAMES, features

_TRIES = 12
_FORBIDDEN = [*rules.RULE_OF, rules.REFUSED_TRIPLE]


class Case(NamedTuple):
    checkpoint: str
    features: frozenset

    def __str__(self):
        names = (name for name in NAMES if name in self.features)
        return "-".join([*self.checkpoint.split(), *names])


def pairs_in(chosen):
    return set(combinations([name for name in NAMES if name in chosen], 2))


def covering_cases(seed):
    """Each case starts from a pair that is left, and takes on whatever covers more."""
    rng, left, cases = random.Random(seed), set(rules.pairs(rules.WORKS)), []
    while left:
        start = features(rng.choice(sorted(left)))
        tries = [_grown(start, left, rng) for _ in range(_TRIES)]
        cases.append(max(tries, key=lambda case: len(pairs_in(case.features) & left)))
        left -= pairs_in(cases[-1].features)
    return cases


def _grown(start, left, rng):
    traits = {name: features(CHECKPOINTS[name]) for name in rules.checkpoints_with(start)}
    checkpoint = rng.choice([name for name in traits if _is_allowed(start | traits[name])])
    chosen = start | traits[checkpoint]
    options = [name for name in NAMES if name not in MODEL_TRAITS | {"cuda"}]
    for name in rng.sample(options, len(options)):
        more = chosen | features(name)
        gains = any((name, other) in left or (other, name) in left for other in chosen)
        if gains and more & MODEL_TRAITS == traits[checkpoint] and _is_allowed(more):
            chosen = more
    if "peer" in chosen and chosen & {"disk", "remote"}:  # or those would serve the peer's pages
        chosen |= {"pd"}
    return Case(checkpoint, chosen if chosen & DEVICES.keys() else chosen | {"cpu"})


def _is_allowed(chosen):
    return not any(map(chosen.issuperset, _FORBIDDEN))
