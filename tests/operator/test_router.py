# SPDX-License-Identifier: Apache-2.0
"""The router, between real HTTP clients and servers on loopback."""

import asyncio
import json
import math
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from hostler_api.api_keys import CHALLENGE_HEADER, PROOF_HEADER, replica_proof
from hostler_operator.parsing.limits import MAX_VALUES
from hostler_operator.router.balancer import ReplicaPool
from hostler_operator.router.body_reader import MAX_BODY_BYTES
from hostler_operator.router.proxy import PrefixRouter, listen
from hostler_operator.router.request_body import affinity_key
from tests.support.ports import free_port

TOKEN = "the-deployments-token"
SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Yes."}


def user(content):
    return {"role": "user", "content": content}


def affinity(**request):
    return affinity_key(json.dumps(request).encode())


@pytest.mark.parametrize(
    ("first", "later", "other"),
    [
        (
            {"messages": [SYSTEM, user("Notes"), user("a")]},
            {"messages": [SYSTEM, user("Notes"), user("a"), ANSWER, user("More")]},
            {"messages": [SYSTEM, user("Notes"), user("b")]},
        ),
        (
            {"messages": [user([{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}])]},
            {"messages": [user("a"), ANSWER, user("More")]},
            {"messages": [user("b")]},
        ),
        ({"input": "a"}, {"input": [user("a"), {"type": "function_call"}]}, {"input": "b"}),
        ({"prompt": "a" * 5000}, {"prompt": ["a" * 5000 + "More"]}, {"prompt": "b" * 5000}),
        ({"prompt": [1] * 2000}, {"prompt": [1] * 2000 + [2]}, {"prompt": [2] * 2000}),
        ({"prompt": "a", "prompt_cache_key": "k"}, {"prompt": "b", "prompt_cache_key": "k"}, {"prompt": "a"}),
    ],
)
def test_a_conversation_keeps_its_affinity_and_no_other_has_it(first, later, other):
    assert None is not affinity(**first) == affinity(**later) != affinity(**other)


@pytest.mark.parametrize(
    "body",
    [b"", b"\xff", b"[]", b"[" * 10**5, b'{"messages": [1]}', b'{"prompt": []}', b'{"prompt": {"a": 1}}'],
    ids=lambda body: repr(body[:20]),
)
def test_a_bad_body_has_none(body):
    assert affinity_key(body) is None


def test_a_body_with_too_many_values_is_not_parsed():
    """Parsed, the largest body of empty lists would take more than a router's memory limit."""
    start = b'{"prompt": "a", "stop": ['
    assert affinity_key(start + b"[]," * 1000 + b"[]]}") == affinity(prompt="a")
    assert affinity_key(start + b"[]," * MAX_VALUES + b"[]]}") is None


def test_shares_are_even_and_a_new_replica_takes_only_its_own():
    pool, keys = ReplicaPool("service", token=TOKEN), [affinity(input=str(number)) for number in range(3000)]
    pool.addresses = {"a", "b", "c"}
    before = [pool.candidates(key)[0] for key in keys]
    pool.addresses |= {"d"}
    after = [pool.candidates(key)[0] for key in keys]
    assert all(700 < share < 800 for share in Counter(after).values())
    assert all(new in (old, "d") for old, new in zip(before, after, strict=True))


def test_one_hot_prefix_spills_over():
    pool, loads = ReplicaPool("service", token=TOKEN), Counter()
    pool.addresses = {"a", "b", "c"}
    with ExitStack() as requests:
        for _ in range(90):
            loads[address := pool.candidates(b"hot")[0]] += 1
            requests.enter_context(pool.track_request(address))
    assert max(loads.values()) == math.ceil(1.25 * 30 + 4)


async def prove(request):
    proof = replica_proof(
        TOKEN, request.headers[CHALLENGE_HEADER], *request.transport.get_extra_info("sockname")
    )
    return web.Response(headers={PROOF_HEADER: proof})


@asynccontextmanager
async def routed(*handlers):
    """The last handler is the fallback. None stands for an address where nothing listens."""
    async with AsyncExitStack() as stack:
        addresses = []
        for handler in handlers:
            if handler is not None:
                app = web.Application(client_max_size=2**30)
                app.router.add_get("/ready", prove)
                app.router.add_route("*", "/{path:.*}", handler)
                server = await stack.enter_async_context(Server(app, host="127.0.0.1"))
            addresses.append(f"127.0.0.1:{server.port if handler else free_port()}")
        pool, port = ReplicaPool(addresses[-1], token=TOKEN), free_port()
        pool.addresses = set(addresses[:-1])
        router = await stack.enter_async_context(aclosing(PrefixRouter(pool)))
        await stack.enter_async_context(listen(router.handle, "127.0.0.1", port))
        yield await stack.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{port}"))


def answering(status):
    async def answer(_):
        return web.Response(status=status)

    return answer


@pytest.mark.parametrize(
    ("service_is_ready", "expected"),
    [(answering(200), "address"), (prove, "service"), (answering(503), "service")],
    ids=["an old engine", "a new engine", "a sidecar's error"],
)
def test_an_address_needs_no_proof_only_while_the_service_leads_to_an_old_engine(
    service_is_ready, expected, monkeypatch
):
    def pod(name, is_ready):
        async def say_name(_):
            return web.Response(text=name)

        app = web.Application()
        app.add_routes([web.get("/ready", is_ready), web.post("/tokenize", say_name)])
        return Server(app, host="127.0.0.1")

    async def scenario():
        async with pod("address", answering(200)) as address, pod("service", service_is_ready) as service:
            pool, port = ReplicaPool(f"127.0.0.1:{service.port}", token=TOKEN), free_port()
            pool.addresses = {f"127.0.0.1:{address.port}"}
            async with (
                aclosing(PrefixRouter(pool)) as router,
                listen(router.handle, "127.0.0.1", port),
                aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http,
            ):

                async def reached():
                    return await (await http.post("/tokenize")).text()

                monkeypatch.setattr("hostler_operator.router.balancer._EJECTION_SECONDS", 3600)
                before = await reached()
                await router.challenge_service()
                meanwhile = await reached()
                monkeypatch.setattr("hostler_operator.router.balancer._EJECTION_SECONDS", 0)
                return before, meanwhile, await reached()

    assert asyncio.run(scenario()) == ("service", expected, "service")


def test_the_request_and_its_key_arrive_unchanged_and_so_does_a_refusal():
    async def echo(request):
        seen = [request.raw_path, request.headers["Authorization"], (await request.read()).decode()]
        return web.json_response(seen, status=401, headers={"X-Request-Id": "7"})

    async def scenario():
        async with routed(echo, None) as http:
            answer = await http.post(
                "/tokenize?a=b", data='{"z":  1.0}', headers={"Authorization": "Bearer k"}
            )
            return answer.status, answer.headers["X-Request-Id"], await answer.json()

    assert asyncio.run(scenario()) == (401, "7", ["/tokenize?a=b", "Bearer k", '{"z":  1.0}'])


@pytest.mark.parametrize(("offered", "is_kept"), [("job-7", True), ("a b", False), ("", False)])
def test_every_replica_tried_gets_one_request_id_and_the_client_gets_it_back(offered, is_kept):
    seen = []

    async def refuse(request):
        seen.extend(request.headers.getall("X-Request-Id"))
        return web.Response(status=429)

    async def scenario(*handlers):
        async with routed(*handlers) as http:
            return (await http.post("/tokenize", headers={"X-Request-Id": offered})).headers["X-Request-Id"]

    returned = asyncio.run(scenario(refuse, refuse))
    assert (seen, returned == offered) == ([returned] * 2, is_kept)
    assert (asyncio.run(scenario(None)) == offered) == is_kept


@pytest.mark.parametrize(
    ("statuses", "result"),
    [
        ((None, 200, None), 200),
        ((503, 200, None), 200),
        ((None, None, 200), 200),
        ((200,), 200),
        ((429, 429, 429), 429),
        ((400, 400, 200), 400),
        ((None, None), 503),
    ],
)
def test_a_replica_that_is_gone_or_refuses_costs_no_request(statuses, result):
    async def scenario():
        async with routed(*(status and answering(status) for status in statuses)) as http:
            return {(await http.post("/v1/completions", json={"prompt": str(n)})).status for n in range(12)}

    assert asyncio.run(scenario()) == {result}


@pytest.mark.parametrize("streams", [True, False])
def test_pieces_arrive_as_they_are_made_and_a_client_that_leaves_ends_the_request(streams):
    async def scenario():
        began, ended = asyncio.Event(), asyncio.Event()

        async def endless(request):
            try:
                if streams:
                    await (response := web.StreamResponse()).prepare(request)
                    await response.write(b"first\n")
                began.set()
                await asyncio.Event().wait()
            finally:
                ended.set()

        async with routed(endless, None) as http, asyncio.timeout(10):
            asking = asyncio.ensure_future(http.post("/v1/completions"))
            await began.wait()
            if streams:
                answer = await asking
                assert await answer.content.readline() == b"first\n"
                answer.close()
            asking.cancel()
            return await ended.wait()

    assert asyncio.run(scenario())


def test_an_answer_that_was_cut_does_not_look_complete():
    async def cut(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"half")
        await asyncio.sleep(0.05)
        request.transport.abort()
        return response

    async def scenario():
        async with routed(cut, None) as http:
            await (await http.post("/v1/completions")).read()

    with pytest.raises(aiohttp.ClientPayloadError):
        asyncio.run(scenario())


def test_a_client_that_does_not_read_holds_the_replica_back_and_then_gets_every_byte():
    pieces, sent = [bytes([number]) * 2**18 for number in range(200)], []

    async def flood(request):
        await (response := web.StreamResponse()).prepare(request)
        for piece in pieces:
            await response.write(piece)
            sent.append(piece)
        return response

    async def scenario():
        async with routed(flood, None) as http:
            answer = await http.post("/v1/completions")
            count = -1
            while count != (count := len(sent)):
                await asyncio.sleep(0.1)
            return count, await answer.read() == b"".join(pieces)

    count, is_whole = asyncio.run(scenario())
    assert (count < len(pieces), is_whole) == (True, True)


OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (OK, 200),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK, 200),
        (b"HTTP/1.0 200 OK\r\n\r\nok", 200),
        (OK + OK.replace(b"ok", b"no"), 200),
        (b"", 503),
        (b"Hello\r\n\r\n", 503),
    ],
    ids=["plain", "interim", "no length", "two answers", "silent", "not HTTP"],
)
def test_a_replica_that_hangs_up_at_each_second_request_or_answers_oddly(answer, status):
    async def replica(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        if b"Content-Length" in answer:
            await reader.read(1)
        writer.close()

    async def scenario():
        async with await asyncio.start_server(replica, "127.0.0.1") as server:
            router = PrefixRouter(ReplicaPool(f"127.0.0.1:{server.sockets[0].getsockname()[1]}"))
            url = f"http://127.0.0.1:{(port := free_port())}"
            async with (
                aclosing(router),
                listen(router.handle, "127.0.0.1", port),
                aiohttp.ClientSession() as http,
            ):
                return [((got := await http.get(url)).status, await got.read() == b"ok") for _ in range(3)]

    assert asyncio.run(scenario()) == [(status, status == 200)] * 3


@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_a_body_over_the_engines_limit_is_refused():
    async def scenario():
        async with routed(answering(200), None) as http:
            answer = await http.post("/v1/completions", data=bytes(MAX_BODY_BYTES + 1))
            return answer.status, (await answer.json())["error"]["code"]

    assert asyncio.run(scenario()) == (413, "body_too_large")
