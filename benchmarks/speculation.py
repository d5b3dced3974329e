"""Decoding with drafts against without, on two engines that take turns.

A rate is that of the tokens after the first. Each pair of replies is checked to be the same.
"""

import argparse
import asyncio
import contextlib
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

from benchmarks.comparison import Row, compare, show
from benchmarks.load import random_prompt
from engine import Engine, Prediction, SamplingParams, StructuredOutputs
from engine.frontend.tokenizer import Tokenizer
from engine.models.files import locate

NOTICE = (
    "The harbour library will close for repairs on the first of March. Books that are due during "
    "the closure may be returned to the ferry office, and no fines will be charged until a week "
    "after we reopen. The reading group will meet in the bakery on Thursdays instead. We are sorry "
    "for the trouble, and we look forward to showing you the new roof in the spring."
)
CODE = '''def summarize(orders):
    """Return the count, total and largest of the paid orders."""
    count, total, largest = 0, 0, None
    for order in orders:
        if order["status"] != "paid":
            continue
        count += 1
        total += order["amount"]
        if largest is None or order["amount"] > largest["amount"]:
            largest = order
    return count, total, largest'''
RECORD = """{"name": "Marta Oyelaran", "role": "engineer", "office": "Lisbon", "started": 2019,
"skills": ["welding", "drafting", "surveying"], "manager": "Piet Haldane", "remote": false,
"projects": [{"title": "North bridge", "hours": 410}, {"title": "Canal locks", "hours": 95}]}"""

QUOTING = [
    f"Repeat this notice word for word.\n\n{NOTICE}",
    f"Copy this code exactly.\n\n```python\n{CODE}\n```",
    f"Copy this JSON exactly.\n\n{RECORD}",
]
EDITING = [
    f"```python\n{CODE}\n```\n\nRewrite this function with `invoice` in place of `order`.",
    "Correct the spelling in this text.\n\n"
    + NOTICE.replace("library", "libary").replace("returned", "retruned").replace("meet", "meat"),
    f"{RECORD}\n\nMarta has moved to the Oslo office and is now a director. Give the updated JSON.",
]
CHAT = [
    "Why is the sky blue?",
    "Suggest a weekend plan for someone who has just moved to a new city.",
    "What is the difference between a process and a thread?",
    "Write a short story about a lighthouse keeper.",
]


def _object(**properties: Any) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


_TEXT, _COUNT, _FLAG = ({"type": kind} for kind in ("string", "integer", "boolean"))
EXTRACTION = [
    (
        "Marta Oyelaran, 41, is an engineer at our Lisbon office since 2019, and not remote.",
        _object(
            first_name=_TEXT,
            last_name=_TEXT,
            age=_COUNT,
            job_title=_TEXT,
            office=_TEXT,
            start_year=_COUNT,
            is_remote=_FLAG,
        ),
    ),
    (
        "Order 5512 by Piet Haldane is paid: 3 hinges at 4 euros, and 2 locks at 15 euros.",
        _object(
            order_id=_COUNT,
            customer=_TEXT,
            status={"enum": ["pending", "paid", "cancelled"]},
            items={"type": "array", "items": _object(name=_TEXT, quantity=_COUNT, price=_COUNT)},
        ),
    ),
    (
        NOTICE,
        _object(
            title=_TEXT,
            place=_TEXT,
            closing_date=_TEXT,
            has_fines=_FLAG,
            reading_group=_object(venue=_TEXT, weekday=_TEXT),
        ),
    ),
]


@dataclass
class Tally:
    drafting: list[float] = field(default_factory=list)
    plain: list[float] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Tally") -> "Tally":
        rates = self.drafting + other.drafting, self.plain + other.plain
        return Tally(*rates, self.counts + other.counts)

    def row(self, name: str) -> Row:
        counts = self.counts
        name += " (replies differed)" * bool(counts["differing"])
        return compare(name, "tokens/s", self.drafting, self.plain) | {
            "drafted_per_token": counts["drafted"] / counts["generated"],
            "accepted": counts["accepted"] / max(counts["drafted"], 1),
        }


class Pair:
    def __init__(self, drafting: Engine, plain: Engine) -> None:
        self._engines, self.plain = (drafting, plain), plain

    async def contest(self, name: str, rounds: list[list[Any]], **settings: Any) -> Row:
        return (await self.play(rounds, **settings)).row(name)

    async def play(self, rounds: list[list[Any]], **settings: Any) -> Tally:
        """Each round's prompts are sent at once."""
        tally = Tally()
        rates = dict(zip(self._engines, (tally.drafting, tally.plain), strict=True))
        settings = {"temperature": 0, "cache_store": False} | settings  # No round drafts the next.
        before = await self._engines[0].stats()
        for turn, prompts in enumerate(rounds):
            params, replies = SamplingParams(seed=turn, **settings), []
            for engine in self._engines[:: -1 if turn % 2 else 1]:
                rate, tokens = await _decode(engine, prompts, params)
                rates[engine].append(rate)
                replies.append(tokens)
            tally.counts["differing"] += replies[0] != replies[1]
        after = await self._engines[0].stats()
        for name in ("drafted", "accepted", "generated"):
            tally.counts[name] = after[f"{name}_tokens"] - before[f"{name}_tokens"]
        return tally


async def _decode(
    engine: Engine, prompts: list[Any], params: SamplingParams
) -> tuple[float, list[list[int]]]:
    times: list[float] = []

    async def reply(prompt: Any) -> list[int]:
        tokens = []
        async for delta in engine.stream(prompt, params):
            tokens += delta.token_ids
            times.append(time.perf_counter())
        return tokens

    replies = await asyncio.gather(*map(reply, prompts))
    return (sum(map(len, replies)) - len(prompts)) / max(times[-1] - times[0], 1e-9), replies


@contextlib.asynccontextmanager
async def open_pair(model: str, speculate: str, **own: Any) -> AsyncIterator[Pair]:
    """Only the engine that drafts gets the settings in `own`."""
    settings: dict[str, Any] = {"host_cache": 0, "disk_cache": 0, "device_cache_tokens": 4096}
    drafting = Engine(model, speculate=speculate, **settings | own)
    engines = [drafting, Engine(model, speculate="off", **settings)]
    async with contextlib.AsyncExitStack() as stack:
        async with asyncio.TaskGroup() as starting:
            for engine in engines:
                starting.create_task(stack.enter_async_context(engine))
        for engine in engines:
            await engine.generate("Once upon", SamplingParams(max_tokens=4, ignore_eos=True))
        yield Pair(*engines)


def _chats(questions: list[str], count: int) -> list[list[Any]]:
    return [[[{"role": "user", "content": text}]] for text in islice(cycle(questions), count)]


async def lookup(options: argparse.Namespace) -> AsyncIterator[Row]:
    async with open_pair(options.model, "ngram") as pair:
        for name, texts in {"quoting": QUOTING, "editing": EDITING, "chat": CHAT}.items():
            chats = _chats(texts, options.rounds)
            yield await pair.contest(f"ngram, {name}", chats, max_tokens=options.tokens)


async def prediction(options: argparse.Namespace) -> AsyncIterator[Row]:
    """The prediction is the reply itself, with a tenth of its tokens replaced at random."""
    tokenizer, tally = Tokenizer(locate(options.model, weights=False)), Tally()
    settings: dict[str, Any] = {"max_tokens": options.tokens, "ignore_eos": True}
    async with open_pair(options.model, "ngram") as pair:
        for turn, chats in enumerate(_chats(CHAT, options.rounds)):
            greedy = SamplingParams(temperature=0, **settings)
            _, (tokens,) = await _decode(pair.plain, chats, greedy)
            words = list(map(tokenizer.token_text, tokens))
            for wrong in random.Random(turn).sample(range(len(words)), len(words) // 10):
                words[wrong] = " purple"
            predicted = Prediction(content="".join(words))
            tally += await pair.play([chats], prediction=predicted, **settings)
    yield tally.row("a prediction that is 90% right")


async def schema(options: argparse.Namespace) -> AsyncIterator[Row]:
    """Facts are taken from a text. The schema is in the prompt too, as clients put it there."""
    tally = Tally()
    async with open_pair(options.model, "ngram") as pair:
        for text, fields in islice(cycle(EXTRACTION), options.rounds):
            chats = _chats(
                [f"{text}\n\nGive that as JSON under this schema: {json.dumps(fields)}"], 1
            )
            form = StructuredOutputs(json=fields)
            tally += await pair.play(chats, structured_outputs=form, max_tokens=2 * options.tokens)
    yield tally.row("JSON under a schema")


async def misses(options: argparse.Namespace) -> AsyncIterator[Row]:
    """At so high a temperature, tokens are all but random.

    A few percent shows only over many pairs, on several launches of each engine.
    """
    noise = {"temperature": 100, "top_k": 0, "top_p": 1, "ignore_eos": True, "max_tokens": 12}
    tallies = {1: Tally(), 8: Tally()}
    for _ in range(options.rounds):
        async with open_pair(options.model, "ngram") as pair:
            for streams in tallies:
                prompts = [random_prompt(2, 256) for _ in range(streams * options.pairs)]
                rounds = [prompts[turn :: options.pairs] for turn in range(options.pairs)]
                tallies[streams] += await pair.play(rounds, **noise)
    for streams, tally in tallies.items():
        yield tally.row(f"ngram, no hits, {streams} at once")


async def model(options: argparse.Namespace) -> AsyncIterator[Row]:
    chats, tokens = _chats(CHAT, options.rounds), options.tokens // 2
    own = {"speculate_quantization": options.draft_quantization}
    async with open_pair(options.large_model, options.draft_model, **own) as pair:
        for temperature in options.temperatures:
            name = f"draft model, chat at temperature {temperature}"
            yield await pair.contest(name, chats, max_tokens=tokens, temperature=temperature)


async def restart(options: argparse.Namespace) -> AsyncIterator[Row]:
    """The same long prompts in two launches. In the second, the drafter's pages come from disk."""
    texts = [f"{n}. {NOTICE * (options.tokens // 16)}\n\n{text}" for n, text in enumerate(CHAT)]
    chats = _chats(texts, min(options.rounds, len(texts)))
    settings = {"max_tokens": options.tokens // 2, "ignore_eos": True, "cache_store": True}
    with tempfile.TemporaryDirectory() as folder:
        own = {"disk_cache": "2GiB", "disk_cache_dir": folder}
        own["speculate_quantization"] = options.draft_quantization
        for name in ("a new long prompt", "that prompt after a restart"):
            async with open_pair(options.large_model, options.draft_model, **own) as pair:
                yield await pair.contest(f"draft model, {name}", chats, **settings)


async def report(rows: AsyncIterator[Row], as_json: bool) -> None:
    async for row in rows:
        show([row], as_json)


def main() -> None:
    parts = {part.__name__: part for part in (lookup, prediction, schema, misses, model, restart)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--large-model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-quantization", help="such as int8")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3, help="prompts, or launches for misses")
    parser.add_argument("--pairs", type=int, default=12, help="in each launch for misses")
    parser.add_argument("--tokens", type=int, default=80, help="the large model makes half")
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0, 0.7])
    parser.add_argument("--json", action="store_true", help="print each row as JSON")
    options = parser.parse_args()
    for part in options.only:
        asyncio.run(report(parts[part](options), options.json))


if __name__ == "__main__":
    main()
