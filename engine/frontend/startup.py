"""Starting and stopping an engine: its core process, its tokenizer and its frontend."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from engine.config import EngineConfig
from engine.core.client import CoreClient
from engine.frontend.download import download
from engine.frontend.preprocessor import TextAssets, load_text_assets
from engine.frontend.primary import PrimaryFrontend
from engine.frontend.tokenizer_actor import TokenizerActor, ToTokenizer
from engine.frontend.tracing import open_tracer
from engine.ipc.launching import cancel_ahead
from engine.ipc.mailbox import Mailbox
from engine.protocol import messages as m
from engine.replicas.client import make_core_client

log = logging.getLogger("kvtier")


@contextlib.asynccontextmanager
async def open_frontend(config: EngineConfig, name: str = "") -> AsyncIterator[PrimaryFrontend]:
    """Start an engine. Leaving the block waits for pending writes to reach the disk.

    `name` tells its core from others in the log.
    """
    log.info("Loading %s. The first time, downloading and compiling can take minutes", config.model)
    inbox: Mailbox[ToTokenizer] = Mailbox()
    core_client = make_core_client(config, inbox, name)
    async with contextlib.AsyncExitStack() as stack:
        tracer = await stack.enter_async_context(open_tracer(config))
        try:
            await core_client.spawn()
            start = m.StartCore(config, str(await download(config)))
            ready, assets = await _load(start, core_client)
        except BaseException:
            await core_client.stop()
            raise
        cancel_ahead()  # if the cores are on Ray
        for line in ready.summary:
            log.info("%s%s", name and f"{name}: ", line)
        actor = TokenizerActor(config, core_client)
        frontend = PrimaryFrontend(start, assets, ready, core_client, inbox, actor, tracer)
        # Undone in reverse, so that the actor is still there to tell callers of the stop.
        stack.callback(asyncio.create_task(actor.run(inbox)).cancel)
        stack.push_async_callback(core_client.stop)
        stack.callback(asyncio.create_task(core_client.run()).cancel)
        stack.push_async_callback(frontend.close)
        await frontend.adapters.load_all(config.lora_modules)
        yield frontend


async def _load(start: m.StartCore, core_client: CoreClient) -> tuple[m.Ready, TextAssets]:
    """The core loads the model while this process loads the tokenizer."""
    assets = asyncio.to_thread(load_text_assets, start.config, Path(start.folder))
    loading = asyncio.create_task(assets)
    try:
        ready = await core_client.load(start)
    finally:  # if both fail, the model's fault is the one to report
        await asyncio.gather(loading, return_exceptions=True)
    return ready, loading.result()
