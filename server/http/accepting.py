"""Taking in connections."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable

log = logging.getLogger("kvtier")

BACKLOG = 2048


async def accept_forever(
    listener: socket.socket,
    protocol: Callable[[], asyncio.Protocol],
    tls: ssl.SSLContext | None = None,
    batch: int = BACKLOG,
) -> None:
    """Take all that are waiting at once, up to `batch`.

    uvloop's own server takes one in each turn of the loop. With a thousand streams a turn is long,
    so new clients, health checks among them, would wait many seconds to be let in.
    """
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    opening: set[asyncio.Task[None]] = set()

    async def connect(client: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the client has left, or does not speak TLS
            await loop.connect_accepted_socket(protocol, client, ssl=tls)

    while True:
        waiting = []
        try:
            waiting.append((await loop.sock_accept(listener))[0])
            while len(waiting) < batch:
                waiting.append(listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:  # most likely out of descriptors, until some client leaves
            log.warning("Cannot accept a connection: %s", error)
            await asyncio.sleep(1)
        # Not awaited, since one client's TLS handshake must not keep the others out.
        for client in waiting:
            opening.add(task := loop.create_task(connect(client)))
            task.add_done_callback(opening.discard)
