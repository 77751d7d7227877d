"""A network that can be partitioned: each link is a relay on loopback."""

import asyncio
import threading
from contextlib import suppress

from support.servers import free_port


class Network:
    """A link that is cut holds its bytes and closes nothing, so neither end is told.

    What was held arrives when it heals, as it would once TCP had sent it again.
    """

    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._links = []
        self._servers = []

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def link(self, port, *ends):
        """Returns a port that leads to `port`, except while one of the ends is cut off."""
        is_up, own_port = asyncio.Event(), free_port()
        is_up.set()
        self._links.append((ends, is_up))
        serving = asyncio.start_server(lambda *c: _relay(*c, port, is_up), "127.0.0.1", own_port)
        self._servers.append(asyncio.run_coroutine_threadsafe(serving, self._loop).result())
        return own_port

    def cut_off(self, end):
        """Cuts the links of this end, and heals all others. With None, heals them all."""
        for ends, is_up in self._links:
            self._loop.call_soon_threadsafe(is_up.clear if end in ends else is_up.set)

    async def _close(self):
        for server in self._servers:
            server.close()
        relays = asyncio.all_tasks() - {asyncio.current_task()}
        for relay in relays:
            relay.cancel()
        await asyncio.gather(*relays, return_exceptions=True)


async def _relay(reader, writer, port, is_up):
    with suppress(OSError, asyncio.CancelledError):
        await is_up.wait()
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(_copy(reader, far_writer, is_up), _copy(far_reader, writer, is_up))
    writer.close()


async def _copy(reader, writer, is_up):
    try:
        with suppress(OSError):
            while data := await reader.read(2**18):
                await is_up.wait()
                writer.write(data)
                await writer.drain()
        await is_up.wait()
    finally:
        writer.close()
