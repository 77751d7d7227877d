import asyncio

import pytest
from drill.network import Network


async def test_a_cut_holds_the_bytes_of_its_links_alone_until_it_heals():
    async def echo(reader, writer):
        while line := await reader.readline():
            writer.write(line)
        writer.close()

    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        with Network() as network:
            port = server.sockets[0].getsockname()[1]
            ports = [network.link(port, name, "server") for name in ("cut", "whole")]
            links = [await asyncio.open_connection("127.0.0.1", each) for each in ports]
            [(cut, _), (whole, _)] = links

            network.cut_off("cut")
            for _, writer in links:
                writer.write(b"hello\n")
            assert await whole.readline() == b"hello\n"
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(cut.readline(), 0.2)

            network.cut_off(None)
            assert await cut.readline() == b"hello\n"
            for _, writer in links:
                writer.close()
