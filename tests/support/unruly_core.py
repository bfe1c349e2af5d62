# SPDX-License-Identifier: Apache-2.0
"""A core process that misbehaves on demand, under the real supervisor.

A request's `cache_salt` says what to do with it, and the file `start` in the model's folder how to start.
"""

import fcntl
import os
import select
import signal
import socket
import sys
import time
from pathlib import Path

from hostler_engine.logs import configure_logging
from hostler_engine.protocol.framing import Decoder, encode
from hostler_engine.protocol.messages import Abort, Failed, Loading, Output, Ready, Stats, ToCore, Update

REPORT = {
    "device": "cpu",
    "dtype": "float32",
    "lossy": ["online.exl3"],
    "fallbacks": {"norm.fused": "ran out of workspace"},
    "capacity": {
        "blocks": 32,
        "blockSize": 64,
        "maxModelLen": 2048,
        "maxSequences": 4,
        "maxBatchTokens": 256,
        "vocabSize": 512,
    },
    "budget": {"total": 900, "runtime": 1, "weights": 2, "rowState": 3, "workspace": 4, "kvCache": 5},
    "routes": [{"operator": "linear", "route": "reference", "minRows": 1, "maxRows": None}],
    "graphSizes": [],
}


def main():
    configure_logging()
    folder = Path(sys.argv[sys.argv.index("--model-dir") + 1])
    server = socket.socket(fileno=int(sys.argv[-1]))
    start = (folder / "start").read_text() if (folder / "start").exists() else ""
    if start == "crash":
        os._exit(3)
    if start not in ("", "wait"):
        server.sendall(encode(Failed(start, "The core's own explanation.")))
        os._exit(1)
    server.sendall(encode(Loading(42)))
    while start == "wait" and (folder / "start").exists():
        if select.select([server], [], [], 0.02)[0]:
            return
    with Path(sys.argv[sys.argv.index("--tokenizer") + 1]).open() as tokenizer:
        fcntl.lockf(tokenizer, fcntl.LOCK_SH)
    server.sendall(encode(Ready(REPORT)))
    serve(server, folder)


def serve(server, folder):
    decoder, held, steps = Decoder(ToCore), set(), 0
    while True:
        outputs = []
        if select.select([server], [], [], 0.02)[0]:
            if not (data := server.recv(2**16)):
                return
            for message in decoder.feed(data):
                if isinstance(message, Abort):
                    held.discard(message.id)
                elif message.cache_salt == "hold":  # one token, then steps without output until the release
                    held.add(message.id)
                    outputs.append(Output(message.id, [5]))
                else:
                    misbehave(message.cache_salt, server, folder)
                    outputs.append(Output(message.id, [5], finish="length"))
        if (folder / "release").exists():
            outputs += [Output(sequence, [6], finish="length") for sequence in held]
            held.clear()
        if outputs or held:
            steps += 1
            server.sendall(encode(Update(outputs, Stats(steps=steps, running=len(held)))))


def misbehave(how, server, folder):
    if how == "hang":
        time.sleep(3600)
    elif how == "oom":
        server.sendall(encode(Failed("InsufficientMemory", "The device ran out of memory.")))
        os._exit(1)
    elif how == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    elif how == "orphan":
        if (parent := os.fork()) == 0:
            if orphan := os.fork():
                (folder / "orphan").write_text(str(orphan))
                os._exit(0)
            time.sleep(3600)
        os.waitpid(parent, 0)


if __name__ == "__main__":
    main()
