# SPDX-License-Identifier: Apache-2.0
"""The real HTTP server over a real core, which is forked so that it starts without its imports."""

import contextlib
import threading

from hostler_api.reports import EngineReport
from hostler_engine.protocol.messages import Update
from tests.support.forked_core import ForkedCore
from tests.support.scripted_server import ScriptedServer


@contextlib.contextmanager
def forked_server(model, folder, prepare=None, **settings):
    with (
        ForkedCore(model, folder, prepare=prepare, **settings) as core,
        ScriptedServer(model, **settings) as server,
    ):
        core.ready()
        engine = server.state.engine
        server.on_loop(engine.attach, core.socket.sendall, EngineReport.model_validate(core.report))

        def relay():
            while data := core.socket.recv(2**20):
                for message in core._decoder.feed(data):
                    if isinstance(message, Update):
                        server.on_loop(engine.deliver, message)

        (relaying := threading.Thread(target=relay)).start()
        try:
            yield server
        finally:
            core.process.kill()
            relaying.join()
