# SPDX-License-Identifier: Apache-2.0
"""Gives each StatefulSet a ready Pod object, whose address leads to one stub of an engine's metrics."""

import asyncio
import json
import sys

import aiohttp
from aiohttp import web

from hostler_api.metrics import Metric

# Loopback addresses, apart from 127.0.0.1 since the port is fixed.
SOUND, HUNG, GARBLED = "127.231.0.1", "127.231.0.2", "127.231.0.3"
_PODS = "/api/v1/namespaces/default/pods"


def exposition():
    """As many lines as an engine's, with twenty buckets for each histogram."""
    lines = []
    for metric in Metric:
        labels = ",".join(f'{label}="a"' for label in ("engine", "model_name", *metric.labels))
        lines += [f"# HELP {metric.exported} {metric.meaning}", f"# TYPE {metric.exported} {metric.kind}"]
        if metric.kind == "histogram":
            lines += [f'{metric.exported}_bucket{{{labels},le="{bound}"}} 0.0' for bound in range(20)]
        else:
            lines.append(f"{metric.exported}{{{labels}}} 0.0")
    return "\n".join([*lines, ""])


async def serve_metrics():
    text = exposition()

    async def answer(request):
        if request.url.host == HUNG:
            await asyncio.Event().wait()
        return web.Response(body=text.encode() if request.url.host == SOUND else b"\xff{" * 4096)

    runner = web.ServerRunner(web.Server(answer, access_log=None, handler_cancellation=True))
    await runner.setup()
    for address in (SOUND, HUNG, GARBLED):
        await web.TCPSite(runner, address, 8000, backlog=1024).start()


async def make_pod(api, stateful_set):
    owner, template = stateful_set["metadata"], stateful_set["spec"]["template"]
    reference = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": owner["name"], "uid": owner["uid"]}
    name = f"{owner['name']}-0"
    pod = template | {"metadata": template["metadata"] | {"name": name, "ownerReferences": [reference]}}
    address = {"hung": HUNG, "garbled": GARBLED}.get(name.partition("-")[0], SOUND)
    status = {"phase": "Running", "podIP": address, "conditions": [{"type": "Ready", "status": "True"}]}
    patch = {
        "data": json.dumps({"status": status}),
        "headers": {"Content-Type": "application/merge-patch+json"},
    }
    await (await api.post(_PODS, json=pod)).read()
    await (await api.patch(f"{_PODS}/{name}/status", **patch)).read()


async def main(url, authorization):
    await serve_metrics()
    session = aiohttp.ClientSession(
        url,
        headers={"Authorization": authorization},
        connector=aiohttp.TCPConnector(ssl=False),
        timeout=aiohttp.ClientTimeout(),
        raise_for_status=True,
    )
    async with session as api, asyncio.TaskGroup() as tasks:
        watch = await api.get("/apis/apps/v1/statefulsets?watch=true&resourceVersion=0")
        async for line in watch.content:
            event = json.loads(line)
            if event["type"] == "ADDED":
                tasks.create_task(make_pod(api, event["object"]))
            elif event["type"] == "DELETED":
                await (await api.delete(f"{_PODS}/{event['object']['metadata']['name']}-0")).read()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
