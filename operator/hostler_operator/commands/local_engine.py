# SPDX-License-Identifier: Apache-2.0
"""The engine of `hostler serve`: its child process, and the config and environment that it starts with.

The engine binds no port itself. It serves on the listening sockets that it is sent over a socket pair.
"""

import asyncio
import importlib.util
import os
import secrets
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hostler_api.api_keys import TOKEN_VARIABLE
from hostler_api.deployment import API_VERSION, KIND, InferenceDeployment
from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_operator.engine_config import EngineEnvironment, engine_config
from hostler_operator.manifests import parse
from hostler_operator.parsing.hub_links import parse_hub_link

_BACKLOG = 2048
_KEPT_CHUNKS = 4096
_CHUNK_BYTES = 2**14
_STOP_SECONDS = 30
_CLUSTER_MODEL_FIELDS = ("cache", "tokenSecretRef", "credentialsSecretRef")
_CLUSTER_FIELDS = ("resources", "autoscaling", "routing", "rollout", "remediation", "paused")


def bind_port(host: str, port: int) -> socket.socket:
    """Binds a socket, so that a bad address fails at once. It refuses connections until `listen_on`."""
    is_dual_stack = not host and socket.has_dualstack_ipv6()
    bound = socket.socket(socket.AF_INET6 if is_dual_stack or ":" in host else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        if is_dual_stack:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise _cannot_listen(host, port, error) from None
    return bound


def engine_command(*arguments: str) -> list[str]:
    if importlib.util.find_spec("torch") is None:
        message = "The engine is not installed. Install Hostler with its `engine` extra."
        raise HostlerError(Reason.INVALID_CONFIG, message)
    return [sys.executable, "-P", "-m", "hostler_engine", *arguments]


class LocalEngine:
    """The engine's process. It drains and exits by itself if this process dies."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        channel: socket.socket,
        on_log_line: Callable[[str], None],
        token: str,
    ) -> None:
        self.token = token
        """Its internal token, for the gates."""
        self._process = process
        self._channel = channel
        self._log: deque[bytes] = deque(maxlen=_KEPT_CHUNKS)
        self.exit_status = asyncio.create_task(self._relay_log(on_log_line))

    @classmethod
    async def start(
        cls, config: Path, environment: dict[str, str], on_log_line: Callable[[str], None], *flags: str
    ) -> Self:
        command = engine_command("serve", "--config", str(config))
        token = environment.get(TOKEN_VARIABLE) or secrets.token_hex(32)
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *command,
                *flags,
                f"--sockets-fd={theirs.fileno()}",
                env=environment | {TOKEN_VARIABLE: token},
                stdin=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Otherwise it gets Ctrl-C twice, which cuts streams.
            )
        return cls(process, ours, on_log_line, token)

    def listen_on(self, bound: socket.socket) -> str:
        """Opens a bound port, passes it to the engine, and returns its URL."""
        host, port = bound.getsockname()[:2]
        with bound:
            try:
                bound.listen(_BACKLOG)
            except OSError as error:  # Another process began to listen in the meantime.
                raise _cannot_listen(host, port, error) from None
            with suppress(ConnectionError):  # `exit_status` reports an engine that has ended.
                socket.send_fds(self._channel, [b"s"], [bound.fileno()])
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def send_signal(self, number: signal.Signals) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    async def stop(self) -> None:
        """Lets the engine drain, and kills its processes if that takes long."""
        self.send_signal(signal.SIGINT)
        await asyncio.wait([self.exit_status], timeout=_STOP_SECONDS)
        if not self.exit_status.done():
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            await asyncio.wait([self.exit_status], timeout=_STOP_SECONDS)
        self._channel.close()

    async def read_log(self) -> str:
        return b"".join(self._log).decode(errors="replace")

    async def _relay_log(self, on_log_line: Callable[[str], None]) -> int:
        """Passes the engine's log on, and returns its exit status as a shell would give it."""
        assert self._process.stderr is not None
        unfinished = b""
        while chunk := await self._process.stderr.read(_CHUNK_BYTES):
            self._log.append(chunk)
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            for line in lines:
                on_log_line(line.decode(errors="replace"))
        if unfinished:
            on_log_line(unfinished.decode(errors="replace"))
        status = await self._process.wait()
        return status if status >= 0 else 128 - status


def _cannot_listen(host: str, port: int, error: OSError) -> HostlerError:
    message = f"Cannot listen on {host or '*'}:{port}: {error.strerror}. Choose another --host or --port."
    return HostlerError(Reason.INVALID_CONFIG, message)


@dataclass(frozen=True)
class Launch:
    """What the engine's process is started with."""

    config: EngineConfig
    environment: dict[str, str]
    unused_fields: list[str]
    """Fields of the manifest that mean something only on a cluster."""


def deployment_of(model: str) -> InferenceDeployment:
    """Returns the manifest that `hostler serve MODEL` stands for. The model is named as it was typed."""
    fields: dict[str, object]
    if os.path.isdir(model):  # noqa: PTH112 - Path would raise for a long name, and take "" for this folder.
        fields = {"source": f"file://{Path(model).resolve()}", "names": [model]}
    elif (link := parse_hub_link(model)) and not link.repository.endswith((".yaml", ".yml")):
        fields = {**link.fields, "names": [link.repository]}
    elif model.startswith(("s3://", "oci://", "file://", "pvc://")):
        fields = {"source": model, "names": [model]}
    else:
        cause = f"{model!r:.200} is not a folder, owner/name, or the address of a whole model on the hub."
        raise HostlerError(Reason.MODEL_NOT_FOUND, f"{cause} For a manifest, use -f FILE.")
    document = {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"name": "local"},
        "spec": {"model": fields},
    }
    return parse(InferenceDeployment, document, "MODEL")


def plan_launch(deployment: InferenceDeployment, environment: Mapping[str, str]) -> Launch:
    """Raises `HostlerError` for a manifest that only a cluster can run."""
    spec = deployment.spec
    if spec.runtime != "Hostler":
        message = (
            "spec.runtime: hostler serve runs only Hostler's engine. Start vLLM, and use hostler verify."
        )
        raise HostlerError(Reason.INVALID_CONFIG, message)
    if spec.parallelism.nodes > 1:
        message = "spec.parallelism.nodes: hostler serve runs on one machine. Leave it out, or use a cluster."
        raise HostlerError(Reason.INVALID_CONFIG, message)
    if spec.model.scheme == "pvc":
        message = "spec.model.source: a claim exists only on a cluster. Use file:// or hf:// here."
        raise HostlerError(Reason.INVALID_CONFIG, message)
    if spec.auth is not None and not environment.get("HOSTLER_API_KEY"):
        message = "spec.auth: the manifest asks for an API key. Set it in HOSTLER_API_KEY."
        raise HostlerError(Reason.INVALID_CONFIG, message)
    nvme_path = spec.kv_cache.nvme.path if spec.kv_cache.nvme else None
    engine_environment = EngineEnvironment(spec.model.source, nvme_path, device_without_gpu="Auto")
    config = engine_config(deployment.metadata.name, spec, engine_environment)
    if "drain_delay" not in spec.server.model_fields_set:  # No router has to learn that this engine stops.
        config = config.model_copy(update={"server": config.server.model_copy(update={"drain_delay": "0s"})})
    if spec.auth is not None and spec.auth.share_prefix_cache:
        config = config.model_copy(update={"share_prefix_cache": True})
    variables = {"HF_ENDPOINT": spec.model.mirror} if spec.model.mirror else {}
    variables |= spec.model.store_variables
    variables |= {entry.name: entry.value or "" for entry in spec.pod.env if entry.value_from is None}
    return Launch(config, {**environment, **variables}, _unused_fields(deployment))


def _unused_fields(deployment: InferenceDeployment) -> list[str]:
    spec = deployment.spec
    written = spec.model_dump(exclude_unset=True)
    fields = [f"model.{field}" for field in written["model"] if field in _CLUSTER_MODEL_FIELDS]
    fields += [f"pod.{field}" for field in written.get("pod", {}) if field != "env"]
    fields += [f"pod.env[{entry.name}]" for entry in spec.pod.env if entry.value_from is not None]
    fields += [field for field in _CLUSTER_FIELDS if field in written]
    if spec.qualification.canary is not None:
        fields.append("qualification.canary")
    if spec.replicas != 1:
        fields.append("replicas")
    if spec.kv_cache.nvme and spec.kv_cache.nvme.storage_class_name:
        fields.append("kvCache.nvme.storageClassName")
    return fields
