# SPDX-License-Identifier: Apache-2.0
"""A chunk that passes unparsed must leave the stream and its counts as the parser would have."""

import asyncio
from itertools import accumulate, pairwise
from unittest.mock import Mock

from hypothesis import example, given, settings
from hypothesis import strategies as st

from hostler_operator.router.upstream import Connection, Peer
from hostler_operator.router.usage import Meter

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
TOKEN = b'data: {"choices":[{"text":"a"}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":3}}\n\n'


def framed(content):
    return b"%x\r\n%b\r\n" % (len(content), content)


# The last one holds what reads as a chunk, if a read begins inside it.
CONTENTS = [
    TOKEN,
    TOKEN * 2,
    TOKEN[:9],
    TOKEN[9:],
    b": ping\n\n",
    USAGE,
    USAGE[:22],
    USAGE[22:],
    framed(TOKEN),
]


async def relay(reads, *, passes_chunks):
    """Returns what the client gets, the meter's counts, and the chunks that passed."""
    sent, passed, spent = [], [], []
    meter = Meter("/v1/completions", 100, spent.append, hides_usage=True)
    connection = Connection(Peer("replica:1", None), lifetime=60)
    connection.connection_made(Mock(get_write_buffer_size=lambda: 0))
    asking = asyncio.create_task(connection.ask("POST", "/", [], []))
    await asyncio.sleep(0)
    connection.data_received(HEAD)
    await asking

    def send(data):
        sent.append(meter.read_events(data))
        return True

    def send_chunk(chunk, start):
        if is_taken := meter.read_token(chunk, start):
            sent.append(chunk[start:-2])
            passed.append(chunk)
        return is_taken

    piping = asyncio.create_task(connection.pipe(send, None, send_chunk if passes_chunks else None))
    await asyncio.sleep(0)
    for data in reads:
        connection.data_received(data)
    await piping
    send(b"")
    assert connection.is_reusable
    return (b"".join(sent), sum(spent), meter.usage(is_complete=True), meter.usage(is_complete=False)), passed


def test_every_token_after_the_first_passes_unparsed():
    reads = [*map(framed, [TOKEN] * 4 + [USAGE, b""])]
    (text, *_), passed = asyncio.run(relay(reads, passes_chunks=True))
    assert (text, passed) == (TOKEN * 4, reads[1:4])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    contents=st.lists(st.sampled_from(CONTENTS), max_size=8), cuts=st.sets(st.integers(1, 300), max_size=4)
)
@example(contents=[TOKEN, framed(TOKEN)], cuts={len(framed(TOKEN)) + 4, 2 * len(framed(TOKEN)) + 4})
@example(contents=[TOKEN, TOKEN[:9], TOKEN[9:], USAGE[:22], USAGE[22:], b": ping\n\n", TOKEN * 2], cuts=set())
def test_wherever_the_reads_end_the_result_is_the_parsers(contents, cuts):
    chunks = [*map(framed, [*contents, b""])]
    stream = b"".join(chunks)
    edges = sorted({0, *accumulate(map(len, chunks)), *(cut for cut in cuts if cut < len(stream))})
    reads = [stream[start:end] for start, end in pairwise(edges)]
    fast, plain = (asyncio.run(relay(reads, passes_chunks=passes))[0] for passes in (True, False))
    assert fast == plain
