"""Real cores and servers in the test's own process, which spares seconds of imports for each."""

import asyncio
import contextlib
import io
import logging
import threading
import time
from concurrent.futures import Future
from functools import partial
from unittest import mock

import msgspec
import uvloop

from engine.core.engine_core import run_core
from engine.core.supervisor import Supervisor
from engine.errors import EngineError
from engine.ipc.mailbox import Mailbox
from engine.protocol import messages as m
from server.cli import make_parser
from tests.support.server import Server


def carried(message, kinds):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kinds)


class InProcess:
    """A `Process`. `before` may hold up or replace what it is sent."""

    machine = "here"

    def __init__(self, frontend):
        self.before = lambda message: message
        self.received = []
        self._inbox = Mailbox()
        self._frontend = frontend
        self._running = asyncio.create_task(self._run())
        self._running.add_done_callback(lambda _: frontend.send(m.Closed()))

    def send(self, message):
        self.received.append(message := carried(message, m.ToCore))
        if message := self.before(message):
            self._inbox.send(message)

    def kill(self):
        self._running.cancel()

    async def stop(self, grace):
        self._inbox.send(m.Closed())
        await asyncio.wait([self._running], timeout=grace)
        assert not grace or self._running.done()
        self.kill()
        with contextlib.suppress(asyncio.CancelledError):
            await self._running

    async def _run(self):
        start, *_ = await self._inbox.receive()
        try:
            if isinstance(start, m.StartCore):
                await run_core(start, self._inbox, _Wire(self._frontend))
        except EngineError as error:
            self._frontend.send(m.Failed(str(error)))


class _Wire:
    def __init__(self, frontend):
        self._frontend = frontend

    def send(self, message):
        self._frontend.send(carried(message, m.ToFrontend))


async def _spawn(module, incoming, inbox):
    return InProcess(inbox)


def cores_here():
    """An engine that starts in this block has its core on its own event loop."""
    return mock.patch("engine.replicas.client.Supervisor", partial(Supervisor, spawn=_spawn))


class _Loop(uvloop.Loop):
    """Only the main thread can take signals."""

    def add_signal_handler(self, number, handler):
        self.terminate = partial(self.call_soon_threadsafe, handler)


class ServerThread(Server):
    """The same command, on a thread. It has a real socket, and no processes to look at or kill."""

    _terminated = False

    def __enter__(self):
        arguments = make_parser().parse_args(self.command[3:])
        self._loop, self._ended, self._log = _Loop(), Future(), io.StringIO()
        self._handler, logger = logging.StreamHandler(self._log), logging.getLogger("kvtier")
        with contextlib.ExitStack() as undo:
            logging.root.addHandler(self._handler)
            undo.callback(logging.root.removeHandler, self._handler)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.INFO)
            run = partial(uvloop.run, loop_factory=lambda: self._loop)
            with cores_here(), mock.patch("uvloop.run", run):
                threading.Thread(target=self._run, args=[arguments], daemon=True).start()
                while not self._is_ready():
                    assert not self._ended.done(), self._ended.result()
                    time.sleep(0.01)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        with self._undo:
            if not self._terminated:
                self.terminate()
            self._ended.result(60)

    def terminate(self):
        self._terminated = True
        self._loop.terminate()

    @property
    def log(self):
        return self._log.getvalue()

    def _run(self, arguments):
        try:
            self._ended.set_result(arguments.run(arguments))
        except BaseException as error:
            self._ended.set_exception(error)
