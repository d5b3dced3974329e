"""A subscriber that applies the events knows what the device and the host hold."""

import asyncio
import contextlib
from collections import defaultdict

import msgspec
import pytest
import zmq.asyncio
from transformers import AutoModelForCausalLM

from engine import Engine, EngineError, SamplingParams
from tests.support.adapters import save_lora
from tests.support.in_process import cores_here
from tests.support.models import prompt
from tests.support.server import is_idle

PAGE_BYTES = 16 * 2 * 2 * 2 * 64 * 2
SETTINGS = {"device": "cpu", "disk_cache": 0, "device_cache_tokens": 128}


class Router:
    """Names each block by all the tokens up to its end, as a router does."""

    def __init__(self, socket):
        self.socket, self.payloads = socket, []
        self.prefixes, self.held = {None: ()}, defaultdict(set)

    async def read(self):
        topic, number, payload = await asyncio.wait_for(self.socket.recv_multipart(), 30)
        assert (topic, int.from_bytes(number)) == (b"kv@pod@m", len(self.payloads))
        self.payloads.append(payload)
        _, events, rank = msgspec.msgpack.decode(payload)
        assert rank == 0
        for event in events:
            match event:
                case ["BlockStored", hashes, parent, tokens, 16, _, medium, adapter]:
                    assert len(tokens) == 16 * len(hashes)
                    before = self.prefixes[parent] or (adapter,)
                    for index, one in enumerate(hashes, 1):
                        self.prefixes[one] = before + tuple(tokens[: 16 * index])
                        assert self.prefixes[one] not in self.held[medium]
                        self.held[medium].add(self.prefixes[one])
                case ["BlockRemoved", hashes, medium]:
                    for one in hashes:
                        self.held[medium].remove(self.prefixes[one])
                case _:
                    assert event == ["AllBlocksCleared"] and number == bytes(8)

    async def catch_up(self, engine):
        while not is_idle(stats := await engine.stats()):
            await asyncio.sleep(0.005)
        counts = [stats[tier]["cached_pages"] for tier in ("device", "host")]
        while await self.socket.poll(20) or [len(self.held[m]) for m in ("GPU", "CPU")] != counts:
            await self.read()

    def expects(self, tokens, adapter=None):
        prefixes = [(adapter, *tokens[:end]) for end in range(16, len(tokens), 16)]
        device = sum(prefix in self.held["GPU"] for prefix in prefixes)
        either = sum(prefix in self.held["GPU"] | self.held["CPU"] for prefix in prefixes)
        return {"device": 16 * device, "host": 16 * (either - device), "disk": 0}


async def test_events_foretell_every_hit_and_can_be_replayed(tiny, tmp_path):
    save_lora(AutoModelForCausalLM.from_pretrained(tiny), tmp_path / "lora")
    with contextlib.ExitStack() as stack, cores_here():
        stack.callback((context := zmq.asyncio.Context()).destroy, linger=0)
        router, asking = Router(context.socket(zmq.SUB)), context.socket(zmq.DEALER)
        router.socket.subscribe(b"kv@")
        port = router.socket.bind_to_random_port("tcp://127.0.0.1")
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "topic": "kv@pod@m"}
        events |= {"endpoint": f"tcp://127.0.0.1:{port}", "replay_endpoint": f"ipc://{tmp_path}/r"}
        settings = SETTINGS | {"host_cache": 14 * PAGE_BYTES, "kv_events_config": events}
        async with Engine(tiny, **settings) as engine:
            await router.read()
            await engine.load_adapter("a", tmp_path / "lora")
            hits = []
            for seed, adapter in [
                (0, None),
                (0, "a"),
                (0, "a"),
                *zip([1, 0, 2, 3, 4, 0], [None] * 6, strict=True),
            ]:
                expected = router.expects(tokens := prompt(70, seed), adapter)
                reply = await engine.generate(tokens, SamplingParams(max_tokens=2, adapter=adapter))
                assert reply.usage.cached_tokens_by_tier == expected
                hits.append(expected)
                await router.catch_up(engine)
            assert all(any(hit[tier] for hit in hits) for tier in ("device", "host"))
            await engine.clear_cache()
            await router.catch_up(engine)
            assert not any(router.held.values())

            asking.connect(events["replay_endpoint"])
            await asking.send_multipart([b"", (2).to_bytes(8)])
            again = [(await asking.recv_multipart())[2] for _ in router.payloads[1:]]
            assert again == [*router.payloads[2:], b""]


@pytest.mark.parametrize(
    ("events", "cause"),
    [({"endpoint": "5557"}, "endpoint"), ({"endpoint": "ipc:///no/such/folder/x"}, "No such file")],
)
async def test_an_endpoint_that_cannot_be_used_stops_the_start(tiny, events, cause):
    with cores_here(), pytest.raises(EngineError, match=f"kv_events_config.*{cause}"):
        async with Engine(tiny, kv_events_config=events, **SETTINGS):
            pass
