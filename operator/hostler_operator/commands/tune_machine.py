# SPDX-License-Identifier: Apache-2.0
"""The engines of `hostler tune`, which it starts as `hostler serve` does, each on a private port."""

import asyncio
import secrets
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx
from huggingface_hub import try_to_load_from_cache

from hostler_api.api_keys import KEY_VARIABLE, POLICY_VARIABLE
from hostler_api.checkpoints.admission import read_checked
from hostler_api.checkpoints.advice import Changes, apply_changes, changed
from hostler_api.checkpoints.headers import Folder
from hostler_api.deployment import DeploymentSpec
from hostler_api.durations import seconds
from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.fit import ModelFacts
from hostler_api.metrics import Metric
from hostler_api.reasons import Reason
from hostler_api.reports import EngineReport
from hostler_operator.commands.local_engine import LocalEngine, bind_port
from hostler_operator.commands.plan import model_files
from hostler_operator.commands.qualification_io import subject_of
from hostler_operator.commands.start_output import StartOutput, private_client, wait_until_ready
from hostler_operator.health.diagnosis import failure_report
from hostler_operator.qualify.client import ModelClient
from hostler_operator.qualify.evidence import Evidence, Subject
from hostler_operator.qualify.gates.audit import read_counters
from hostler_operator.qualify.runner import qualify
from hostler_operator.qualify.suite import Suite
from hostler_operator.qualify.transport import (
    Endpoint,
    FaultError,
    InterruptionError,
    Transport,
    UnsupportedError,
)
from hostler_operator.tune.search import TrialError
from hostler_operator.tune.traffic import Traffic
from hostler_operator.tune.trials import EngineFacts, Round
from hostler_operator.tune.workload import Workload

_TRIAL_SETTINGS: Changes = {
    "kvCache.nvme": None,  # Its folder may be that of an engine that serves.
    "restartPolicy.maxRestarts": 0,
    "server.maxQueue": 2**16,
    "server.overrideGenerationConfig.maxNewTokens": None,
    "apiKeysFile": None,
    "drainSeconds": 0,
}
_BETWEEN_RANKS = ("collective.", "pipeline.static")
_NO_RESTART = " None is left: "
_EXIT_SECONDS = 60  # An engine whose core has crashed fails its requests, and ends a moment later.
_BUSY_MEBIBYTES = 2048  # A desktop takes less, and any model more.
_QUERY_SECONDS = 30


def check_gpus_are_free(ranks: int, environment: Mapping[str, str]) -> None:
    """Raises `HostlerError` if something else runs on a GPU that the engine would take."""
    command = ["nvidia-smi", "--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=_QUERY_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return  # The engine says what is wrong, if it needs a GPU.
    gpus = [fields for line in listed.splitlines() if len(fields := line.split(", ")) == 3]
    visible = environment.get("CUDA_VISIBLE_DEVICES", ",".join(index for index, _, _ in gpus))
    for name in [name.strip() for name in visible.split(",") if name.strip()][:ranks]:
        for index, uuid, used in gpus:
            is_named = name == index or uuid.startswith(name)
            if is_named and used.isdecimal() and int(used) > _BUSY_MEBIBYTES:
                message = (
                    f"GPU {index} has {int(used):,} MiB in use. A search would slow what runs there, and be "
                    "misled by it. Name free GPUs in CUDA_VISIBLE_DEVICES."
                )
                raise HostlerError(Reason.INSUFFICIENT_MEMORY, message)


class LocalMachine:
    """This machine, or the Job's pod."""

    def __init__(
        self,
        config: EngineConfig,
        spec: DeploymentSpec,
        environment: Mapping[str, str],
        suite: Suite,
        output: StartOutput,
    ) -> None:
        self.config = config
        self._spec = spec
        self._environment = {name: value for name, value in environment.items() if name != POLICY_VARIABLE}
        # Other users of the machine can reach loopback, so each search has a key of its own.
        self._key = self._environment[KEY_VARIABLE] = secrets.token_hex(16)
        self._suite = suite
        self._output = output

    def now(self) -> float:
        return time.monotonic()

    def model_facts(self) -> ModelFacts:
        """An engine has fetched the model by now, so the hub is asked only if that copy is elsewhere."""
        scheme, _, location = self.config.model.source.partition("://")
        folder = Path(location) if scheme == "file" else None
        if scheme == "hf":
            cached = try_to_load_from_cache(location, "config.json", revision=self.config.model.revision)
            with suppress(HostlerError):
                if isinstance(cached, str):
                    return read_checked(Folder(Path(cached).parent), self.config)
        return read_checked(model_files(self._spec.model, folder), self.config)

    @asynccontextmanager
    async def start(self, changes: Changes) -> AsyncIterator["_Engine"]:
        config = changed(self.config, changes | _TRIAL_SETTINGS)
        subject = subject_of(self._spec)
        apply_changes(subject.spec or {}, changes)
        with tempfile.TemporaryDirectory(prefix="hostler-") as folder:
            config_file = Path(folder, "engine.json")
            config_file.write_text(config.to_json())
            last_words = Path(folder, "failure.json")
            self._output.show_progress("Starting the engine")
            process = await LocalEngine.start(
                config_file,
                self._environment,
                self._output.relay_if_verbose,
                f"--termination-log={last_words}",
            )
            url = process.listen_on(bind_port("127.0.0.1", 0))
            endpoint = Endpoint(url, config.model.names, self._key, process.read_log, token=process.token)
            engine = _Engine(endpoint, self._suite, subject)
            try:
                await engine.wait_until_ready(process, config.model.source, self._output)
                yield engine
            except (FaultError, InterruptionError, UnsupportedError) as error:
                if not await engine.is_ready():
                    await asyncio.wait([process.exit_status], timeout=_EXIT_SECONDS)
                raise TrialError(
                    _cause_of_exit(process, last_words) or f"It failed a request: {error}."
                ) from None
            finally:
                await engine.close()
                await process.stop()
                self._output.end_progress()


def _cause_of_exit(process: LocalEngine, last_words: Path) -> str | None:
    if last_words.exists() and (report := failure_report(last_words.read_text())):
        return f"{report.reason}: {report.message.partition(_NO_RESTART)[0]}"
    return (
        f"The engine exited with status {process.exit_status.result()}."
        if process.exit_status.done()
        else None
    )


class _Engine:
    facts: EngineFacts
    _traffic: Traffic

    def __init__(self, endpoint: Endpoint, suite: Suite, subject: Subject) -> None:
        self.download_seconds = 0.0
        self._endpoint = endpoint
        self._suite = suite
        self._subject = subject
        self._transport = Transport(endpoint, seconds(suite.settings.request_timeout))

    async def wait_until_ready(self, process: LocalEngine, source: str, output: StartOutput) -> None:
        began = time.monotonic()

        def on_phase(readiness: dict[str, str]) -> None:
            if readiness["status"] == "Downloading" and readiness["detail"][:1].isdigit():
                self.download_seconds = time.monotonic() - began
            output.show_phase(source, readiness)

        async with private_client(self._endpoint.url, self._endpoint.key) as http:
            ready = asyncio.create_task(wait_until_ready(http, self._endpoint.names[0], on_phase))
            try:
                await asyncio.wait([ready, process.exit_status], return_when=asyncio.FIRST_COMPLETED)
            finally:
                ready.cancel()
            if process.exit_status.done():
                raise InterruptionError("the engine has ended")
        self.facts = _facts_of(ready.result()[0])

    async def is_ready(self) -> bool:
        async with private_client(self._endpoint.url, self._endpoint.key) as http:
            try:
                return (await http.get("/ready", timeout=_QUERY_SECONDS)).is_success
            except httpx.TransportError:
                return False

    async def warm_up(self, workload: Workload, clients: int, max_seconds: float) -> None:
        self._traffic = Traffic(ModelClient(self._transport, self._suite.settings), workload, clients)
        await self._traffic.warm_up(max_seconds)

    async def run_round(self, number: int, max_seconds: float) -> Round:
        timed = await self._traffic.run_round(number, max_seconds)
        # The engine retries a step that runs out of memory, so no request need fail.
        if any((await read_counters(self._transport, [Metric.OOMS.exported])).values()):
            raise TrialError(f"{Reason.DEVICE_OUT_OF_MEMORY}: A step ran out of memory.")
        return timed

    async def qualify(self, gates: Collection[str] | None = None) -> Evidence:
        return await qualify(self._endpoint, self._suite, subject=self._subject, gates=gates)

    async def close(self) -> None:
        await self._transport.close()


def _facts_of(report: EngineReport) -> EngineFacts:
    return EngineFacts(
        device=report.device,
        weights=report.weights,
        capacity=report.capacity,
        budget=report.budget,
        has_arena=report.arena_bytes > 0,
        collectives=sorted({each.route for each in report.routes if each.route.startswith(_BETWEEN_RANKS)}),
    )
