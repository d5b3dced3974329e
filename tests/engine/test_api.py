"""The `Engine` class."""

import asyncio
import gc
import subprocess
import sys
import weakref

import psutil
import pytest

from engine import (
    Engine,
    InvalidRequest,
    Overloaded,
    SamplingParams,
    StructuredOutputs,
    Unavailable,
)
from tests.support.models import prompt
from tests.support.server import is_idle

LONG = SamplingParams(max_tokens=900, ignore_eos=True)


async def refusals_of(engine, all_params):
    """For each kind of error, whether each was freed with its request, with no collector."""
    errors = {}

    async def ask(params):
        try:
            await engine.generate("a", params)
        except (InvalidRequest, Overloaded) as error:
            errors.setdefault(type(error), []).append(weakref.ref(error))

    gc.disable()
    try:
        await asyncio.gather(*map(ask, all_params))
        return {kind: ["kept" if ref() else "freed" for ref in errors[kind]] for kind in errors}
    finally:
        gc.enable()


async def test_an_engine_from_start_to_stop(tiny):
    children = psutil.Process().children()
    async with Engine(tiny, disk_cache=0, max_num_seqs=1, max_queued=1) as engine:
        params = SamplingParams(max_tokens=30, seed=5)
        messages = [{"role": "user", "content": "Hello"}]
        whole = await engine.generate(messages, params)
        deltas = [delta async for delta in engine.stream(messages, params)]
        assert "".join(delta.text for delta in deltas) == whole.text
        assert deltas[-1].usage.cached_tokens == 16

        with pytest.raises(InvalidRequest, match="empty"):
            await engine.generate("")
        with pytest.raises(InvalidRequest, match="room for 2 choices"):
            await engine.generate_all("a", SamplingParams(n=3))
        bad_grammar = SamplingParams(structured_outputs=StructuredOutputs(regex="("))
        refusals = await refusals_of(engine, [bad_grammar, LONG, LONG, LONG])
        assert refusals == {InvalidRequest: ["freed"], Overloaded: ["freed"]}

        before = (await engine.stats())["generated_tokens"]
        async for _ in engine.stream("a", LONG):
            break
        while not is_idle(stats := await engine.stats()):
            await asyncio.sleep(0.01)
        assert stats["generated_tokens"] - before < 900

        await engine.warm(prompt(40), SamplingParams(n=2, min_tokens=5))
        assert (await engine.generate(prompt(40), params)).usage.cached_tokens == 32
        await engine.clear_cache()
        assert (await engine.generate(prompt(40), params)).usage.cached_tokens == 0
    assert psutil.Process().children() == children
    with pytest.raises(Unavailable):
        await engine.generate("a")


@pytest.mark.full
def test_a_script_needs_no_main_guard_and_its_folder_may_hold_any_names(tiny, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/tiers.py").write_text("raise SystemExit('the wrong module')")
    (tmp_path / "script.py").write_text(f"""
import asyncio
from engine import Engine, SamplingParams

async def main():
    async with Engine({str(tiny)!r}, disk_cache=0) as engine:
        reply = await engine.generate("a", SamplingParams(max_tokens=3, ignore_eos=True))
        print(reply.finish_reason)

asyncio.run(main())
""")
    command = [sys.executable, tmp_path / "script.py"]
    assert subprocess.check_output(command, cwd=tmp_path / "elsewhere", text=True) == "length\n"
