# SPDX-License-Identifier: Apache-2.0
"""`hostler plan`: predicts a manifest's memory budget from the model's config and tensor headers."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hostler_api.cards import card_named
from hostler_api.checkpoints.admission import Room, read_checked
from hostler_api.checkpoints.advice import host_bytes, host_shortfall, remedies
from hostler_api.checkpoints.headers import Files, Folder
from hostler_api.deployment import InferenceDeployment
from hostler_api.errors import HostlerError
from hostler_api.fit import Fit, Hardware, activation_bytes, predict
from hostler_api.parallelism import Parallelism
from hostler_api.quantity import to_bytes
from hostler_api.reasons import Reason
from hostler_api.sizing import Sizing, gib
from hostler_api.spec.model import REGISTRY_ENDPOINT, S3_ENDPOINT, ModelSettings
from hostler_api.traffic import Link, decode_traffic, link_seconds, prefill_traffic, received_bytes
from hostler_operator.engine_config import EngineEnvironment, engine_config
from hostler_operator.manifests import read_deployments

if TYPE_CHECKING:
    from hostler_api.hub.source import Source

_MIN_GPU_MEMORY = 2**30  # It catches a missing unit.
_READ_SECONDS = 900
_LINK_MICROSECONDS = 6.0  # about what a push collective takes over PCIe
_PROMPT_TOKENS = 32768
_ENDPOINT_VARIABLES = (S3_ENDPOINT, "AWS_ENDPOINT_URL", REGISTRY_ENDPOINT)


def plan(
    file: Annotated[Path, typer.Option("--file", "-f", help="A manifest, or - for standard input.")],
    gpu_memory: Annotated[str | None, typer.Option(help="The memory of one GPU, such as 96Gi.")] = None,
    model_dir: Annotated[Path | None, typer.Option(help="Read the model here, not at its source.")] = None,
    card: Annotated[str | None, typer.Option(help="Plan for this card, such as sm_120 or V100.")] = None,
    link_bandwidth: Annotated[
        float | None, typer.Option(help="Estimate communication over a link of this many GB/s, such as 25.")
    ] = None,
    link_latency: Annotated[
        float | None, typer.Option(help="The microseconds of a small collective on it.", show_default="6")
    ] = None,
) -> None:
    """Print the memory budget of each device, and whether it fits. Exits with 1 if it does not."""
    gpu = _gpu(card, gpu_memory)
    link = _link(link_bandwidth, link_latency)
    fits = [_plan_one(deployment, gpu, model_dir, link) for deployment in read_deployments(file)]
    if not all(fits):
        raise typer.Exit(1)


def _gpu(card_name: str | None, gpu_memory: str | None) -> Hardware | None:
    """`gpu_memory` overrules the card's, since most cards come in several sizes."""
    size = None if gpu_memory is None else _parse_gpu_memory(gpu_memory)
    if card_name is None:
        return Hardware(size, is_gpu=True) if size else None
    card = card_named(card_name, "--card")
    return Hardware(size or card.memory, is_gpu=True, has_bfloat16=card.capability >= 80)


def _link(gigabytes: float | None, microseconds: float | None) -> Link | None:
    if gigabytes is None and microseconds is None:
        return None
    if gigabytes is None:
        raise HostlerError(Reason.INVALID_CONFIG, "--link-latency needs --link-bandwidth.")
    if not 0.001 <= gigabytes <= 10_000:
        message = f"--link-bandwidth is {gigabytes:g}. Give 0.001 to 10,000 GB/s, such as 25 for PCIe 5."
        raise HostlerError(Reason.INVALID_CONFIG, message)
    microseconds = _LINK_MICROSECONDS if microseconds is None else microseconds
    if not 0 <= microseconds <= 1_000_000:
        message = f"--link-latency is {microseconds:g}. Give 0 to 1,000,000 microseconds, such as 6."
        raise HostlerError(Reason.INVALID_CONFIG, message)
    return Link(bandwidth=gigabytes * 1e9, latency=microseconds / 1e6)


def _plan_one(
    deployment: InferenceDeployment, gpu: Hardware | None, model_dir: Path | None, link: Link | None
) -> bool:
    """Prints one deployment's budget, and returns whether it fits."""
    name = deployment.metadata.name
    spec = deployment.spec
    if spec.runtime != "Hostler":
        raise HostlerError(
            Reason.INVALID_CONFIG, f"{name} runs vLLM, whose memory hostler plan cannot predict."
        )
    hardware = gpu or Room.of(spec.resources, None).hardware
    if hardware is None:
        asks = (
            "asks for a GPU. Give"
            if spec.resources.has_gpu
            else "sets no resources.limits.memory. Set it, or give"
        )
        raise HostlerError(Reason.INVALID_CONFIG, f"{name} {asks} the GPU's size, as in --gpu-memory 80Gi.")
    config = engine_config(
        name, spec, EngineEnvironment(spec.model.source, nvme_path=None, device_without_gpu="CPU")
    )
    facts = read_checked(model_files(spec.model, model_dir), config)
    fit = predict(config, facts, hardware)

    typer.echo(
        f"{name}: {spec.model.source} on {_describe_devices(spec.parallelism, hardware)}\n{_table(fit)}"
    )
    host_problem = None
    if hardware.is_gpu and (held := host_bytes(config, facts)):
        typer.echo(f"Each pod also holds {gib(held)} in host memory.")
        host_problem = host_shortfall(config, facts, spec.resources.limits.get("memory"))
    if hardware.is_gpu and not spec.resources.has_gpu:
        typer.echo("The manifest asks for no GPU, so a cluster would run it on a CPU.")
    if host_problem:
        typer.echo(f"It does not fit the host. {host_problem}")
    elif capacity := fit.capacity:
        tokens = capacity.blocks * capacity.block_size
        longest = capacity.max_model_len
        typer.echo(f"It fits. The KV cache holds {tokens:,} tokens; the longest sequence is {longest:,}.")
        if not spec.engine.max_sequences:
            typer.echo(f"Up to {capacity.max_sequences} sequences run at once, by default.")
        if hardware.is_gpu and config.engine.leaves_speculation_open:
            typer.echo(f"Speculation: {fit.default.describe(config.engine)}.")
    if fit.capacity is None:
        typer.echo("It does not fit. Any one of these would:")
        typer.echo("\n".join(f"  {remedy}" for remedy in remedies(config, facts, hardware)))
    if link is not None:
        typer.echo(_communication(fit.sizing, hardware, link))
    return fit.capacity is not None and not host_problem


def _communication(sizing: Sizing, hardware: Hardware, link: Link) -> str:
    if sizing.config.parallelism.ranks == 1:
        return "It has one rank, which uses no link."
    itemsize = activation_bytes(sizing.config, sizing.model, hardware)
    length = min(_PROMPT_TOKENS, sizing.length)
    prefill = prefill_traffic(sizing, itemsize, length, link.bandwidth)
    lines = [
        f"Over {link.bandwidth / 1e9:g} GB/s and {link.latency * 1e6:g} µs, communication adds an estimated:",
        f"  {link_seconds(prefill, link) / length * 1e6:,.0f} µs a token to a prompt of {length:,}, "
        f"for {received_bytes(prefill) / length / 1e6:,.2f} MB a token",
    ]
    for sequences in sorted({1, sizing.draft_depths.max_sequences(sizing.draft_depths.layer_depth)}):
        step = decode_traffic(sizing, itemsize, sequences)
        lines.append(
            f"  {link_seconds(step, link) * 1e3:,.1f} ms to a decode step of {sequences}, "
            f"for {step.total()} collectives and {received_bytes(step) / 1e6:,.1f} MB"
        )
    return "\n".join(lines)


def _describe_devices(layout: Parallelism, hardware: Hardware) -> str:
    size = gib(hardware.memory)
    if layout.ranks == 1:
        return f"a GPU of {size}" if hardware.is_gpu else f"a CPU with a memory limit of {size}"
    devices = (
        f"GPUs of {size}" if hardware.is_gpu else f"CPU ranks, with a memory limit of {size} for each pod"
    )
    written = ", ".join(
        f"{field} {count}" for field, count in layout.model_dump(exclude_defaults=True).items()
    )
    return f"{layout.ranks} {devices}\nUnder {written}, the fullest holds:"


def _table(fit: Fit) -> str:
    budget = fit.budget
    rows = [
        ("Weights", budget.weights, ""),
        ("KV cache", budget.kv_cache, f"{budget.kv_cache // fit.block_bytes:,} blocks"),
        ("Row state", budget.row_state, ""),
        ("Workspace", budget.workspace, "estimate"),
        ("Runtime", budget.runtime, "estimate"),
        ("Total", fit.needed, f"of {gib(max(0, budget.total))}"),
    ]
    return "\n".join(f"  {label:<10}{gib(size):>12}  {note}".rstrip() for label, size, note in rows)


def model_files(model: ModelSettings, model_dir: Path | None) -> Files:
    from hostler_api.hub.client import HUB, Repository
    from hostler_api.hub.source import RemoteFiles

    if model_dir is not None or model.scheme == "file":
        return Folder(model_dir or Path(model.location))
    if model.store_origin is not None:
        store = _open_store(model)
        return RemoteFiles(store, store.commit_of(model.revision))
    if model.scheme != "hf":
        message = f"{model.source} exists only on a cluster. Give a copy of its config.json with --model-dir."
        raise HostlerError(Reason.INVALID_CONFIG, message)
    users_hub = (os.environ.get("HF_ENDPOINT") or HUB).rstrip("/")
    hub = (model.mirror or users_hub).rstrip("/")
    # A manifest must not be able to collect the token.
    repository = Repository(
        model.location,
        hub,
        sends_token=hub == users_hub,
        deadline=time.monotonic() + _READ_SECONDS,
        follows_plain_redirects=False,
    )
    return RemoteFiles(repository, model.revision or "main")


def _open_store(model: ModelSettings) -> "Source":
    """A manifest must not be able to collect credentials, so a server that only it names gets none."""
    from hostler_api.hub.sources import open_store, with_docker_login

    users_servers = (os.environ.get(name, "").rstrip("/") for name in _ENDPOINT_VARIABLES)
    is_users_server = model.endpoint is None or model.endpoint in users_servers
    settings = (with_docker_login(os.environ) if is_users_server else {}) | model.store_variables
    deadline = time.monotonic() + _READ_SECONDS
    return open_store(model.source, settings, uses_profiles=is_users_server, deadline=deadline)


def _parse_gpu_memory(text: str) -> int:
    try:
        if (size := to_bytes(text)) >= _MIN_GPU_MEMORY:
            return size
    except ValueError:
        pass
    raise HostlerError(
        Reason.INVALID_CONFIG, f"--gpu-memory is {text!r}. Write a size such as 80Gi or 81559Mi."
    )
