import asyncio
import contextlib
import socket

from server.accepting import accept_forever


async def test_all_who_wait_are_let_in_within_a_few_turns_of_the_loop():
    opened = []

    class Counting(asyncio.Protocol):
        def connection_made(self, transport):
            opened.append(transport)

    with (
        socket.create_server(("127.0.0.1", 0), backlog=64) as listener,
        contextlib.ExitStack() as clients,
    ):
        for _ in range(50):
            clients.enter_context(socket.create_connection(listener.getsockname()))
        accepting = asyncio.create_task(accept_forever(listener, Counting))
        for _ in range(10):
            await asyncio.sleep(0)
        accepting.cancel()
        for transport in opened:
            transport.close()
    assert len(opened) == 50
