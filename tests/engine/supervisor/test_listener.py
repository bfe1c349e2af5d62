# SPDX-License-Identifier: Apache-2.0
import asyncio
import gc
import socket
import struct
import weakref

import pytest

from hostler_engine.supervisor.listener import Listener, bind


async def no_content(scope, receive, send):
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


@pytest.mark.parametrize("resets", [False, True])
def test_nothing_is_kept_of_an_idle_connection_that_its_client_ends(resets):
    async def visit():
        listener, door = Listener(no_content), bind("127.0.0.1", 0)
        serving = asyncio.create_task(listener.serve([door]))
        reader, writer = await asyncio.open_connection(*door.getsockname())
        writer.write(b"GET / HTTP/1.1\r\nHost: engine\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")
        (connection,) = map(weakref.ref, listener.server_state.connections)
        linger = struct.pack("ii", resets, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        writer.close()
        while listener.server_state.connections:
            await asyncio.sleep(0.01)
        gc.collect()
        kept = connection()
        listener.stop()
        await serving
        return kept

    assert asyncio.run(visit()) is None
