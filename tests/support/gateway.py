# SPDX-License-Identifier: Apache-2.0
"""A gateway on loopback, in a thread of the test's process, with the files that the operator would mount."""

import asyncio
import threading

import anthropic
import httpx
import openai
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from hostler_api.api_keys import key_digest
from hostler_api.gateway_config import ACTIVITY_PATH, METRICS_PATH, Activity, GatewayConfig
from hostler_operator.router.gateway_process import running
from tests.support.ports import free_port
from tests.support.waiting import eventually

SALT = "the-gateways-uid"
ADMIN_TOKEN = "the-gateways-token"


def backend(deployment, port, *, names=None, auth=None, **fields):
    """`auth` lists the keys of the deployment's own Secret."""
    digests = None if auth is None else [key_digest(key.encode(), SALT) for key in auth]
    address = f"127.0.0.1:{port}"
    return {
        "deployment": deployment,
        "names": names or [deployment],
        "service": address,
        "replicas": address,
        "token": f"token-of-{deployment}",
        "key_digests": digests,
    } | fields


def soon(check):
    return eventually(check, seconds=30, interval=0.01)


class RunningGateway:
    def __init__(self, folder, *backends, **settings):
        self.folder = folder
        self.file = folder / "gateway.json"
        self._write(backends, **settings)
        self.port, self.admin_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)
        self._loop = uvloop.new_event_loop()
        self._running = running(self.file, "127.0.0.1", self.port, self.admin_port)
        self.gateway = self._loop.run_until_complete(self._running.__aenter__())
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.on_loop(self._running.__aexit__(None, None, None))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def configure(self, *backends, **settings):
        """Rewrites the files, and returns once the gateway has read them."""
        config = self._write(backends, **settings)
        soon(lambda: [each.backend for each in self.gateway.models.by_deployment.values()] == config.backends)

    def openai(self, key="unused"):
        """Strict: every answer must fit the client's own types."""
        options = {"max_retries": 0, "_strict_response_validation": True, "http_client": self._sdk(openai)}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, **options)

    def anthropic(self, key="unused"):
        options = {"max_retries": 0, "_strict_response_validation": True, "http_client": self._sdk(anthropic)}
        return anthropic.Anthropic(base_url=self.url, api_key=key, **options)

    def chat(self, model, key=None, text="Hi", **fields):
        body = {"model": model, "messages": [{"role": "user", "content": text}]} | fields
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return self.http.post("/v1/chat/completions", json=body, headers=headers)

    def admin(self, path, **parameters):
        return self.http.get(f"http://127.0.0.1:{self.admin_port}/{ADMIN_TOKEN}{path}", params=parameters)

    def activity(self, **parameters):
        return Activity.model_validate_json(self.admin(ACTIVITY_PATH, **parameters).text)

    def metric(self, metric, suffix="", **labels):
        """The sum of the series that have these labels."""
        families = text_string_to_metric_families(self.admin(METRICS_PATH).text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == metric.exported + suffix and labels.items() <= sample.labels.items()
        )

    def wait_until_idle(self):
        """A request is counted just after its client has the last byte."""
        soon(lambda: not self.gateway.num_in_flight)

    def wait_until_held(self, deployment, count=1):
        soon(lambda: self.activity().models[deployment].held == count)

    @staticmethod
    def _sdk(module):
        return module.DefaultHttpxClient(verify=False, trust_env=False)  # Loading the CAs takes long.

    def _write(self, backends, teams=None, **settings):
        """`teams` holds the settings of each named key. The key of the name `a` is `key-a`."""
        keys = None
        if teams is not None:
            keys = [{"name": name, "keys_file": str(self.folder / name)} | teams[name] for name in teams]
            for name in teams:
                (self.folder / name).write_text(f"key-{name}\n")
        config = GatewayConfig.model_validate(
            {"backends": list(backends), "keys": keys, "salt": SALT, "admin_token": ADMIN_TOKEN} | settings
        )
        (draft := self.folder / "draft").write_text(config.model_dump_json())
        draft.replace(self.file)
        return config
