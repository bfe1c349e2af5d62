# SPDX-License-Identifier: Apache-2.0
"""The `hostler-engine` command."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from hostler_api.errors import HostlerError
from hostler_api.garbage import lasting_imports
from hostler_api.models.online import OnlineQuantization
from hostler_api.reasons import Reason
from hostler_api.reports import FailureReport
from hostler_engine.cache.files import cache_folder, purge_entries
from hostler_engine.logs import configure_logging
from hostler_engine.supervisor.config import load_config

logger = logging.getLogger("hostler_engine")
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_TERMINATION_LOG_BYTES = 4096  # The kubelet cuts the rest off, which would break the JSON.


@app.callback()
def _commands() -> None:
    """Hostler's inference engine."""


@app.command()
def serve(
    config: Annotated[Path, typer.Option(help="The engine's config, as JSON.")],
    host: Annotated[str, typer.Option(help="Address to listen on.", show_default="every address")] = "",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Port to listen on; 0 takes a free one.")
    ] = 8000,
    termination_log: Annotated[Path | None, typer.Option(help="File for the cause of a fatal fault.")] = None,
    node: Annotated[int, typer.Option(min=0, help="This node's number in its replica. Node 0 leads.")] = 0,
    leader: Annotated[str | None, typer.Option(help="The host of node 0, for the other nodes.")] = None,
    # `hostler serve` passes this one, for an `InheritedListener`.
    sockets_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve one model over HTTP, and restart its engine when it crashes or hangs."""
    # PID 1 would ignore SIGTERM until the drain's own handler is in place.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    with lasting_imports():  # This is slow to import, and --help does not need it.
        from hostler_engine.supervisor.main import run

    configure_logging()
    status = 1
    try:
        asyncio.run(
            run(
                load_config(config),
                config,
                host=host,
                port=port,
                sockets_fd=sockets_fd,
                node=node,
                leader=leader,
            )
        )
        status = 0
    except HostlerError as error:
        logger.error("%s: %s", error.reason, error.message)
        write_failure(termination_log, error.reason, error.message)
    except Exception as error:
        logger.exception("The supervisor failed")
        write_failure(termination_log, Reason.ENGINE_CRASHED, f"The supervisor failed: {error!r}")
    sys.stderr.flush()
    os._exit(status)  # A normal exit would wait for the threads of an unfinished download.


@app.command()
def check(
    config: Annotated[Path, typer.Option(help="The engine's config, as JSON.")],
    termination_log: Annotated[Path | None, typer.Option(help="File for the cause of a fault.")] = None,
) -> None:
    """Check a config, and its model if that is a folder. This needs no GPU and no network."""
    from hostler_engine.supervisor.fetch import check_local_model  # This is slow to import.

    try:
        check_local_model(load_config(config))
    except HostlerError as error:
        write_failure(termination_log, error.reason, error.message)
        sys.exit(f"Error: {error.message}")


@app.command()
def doctor(
    ranks: Annotated[
        int | None, typer.Option(min=2, max=64, help="How many GPUs to check.", show_default="all")
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Check ranks on the CPU, by default two.")] = False,
) -> None:
    """Measure the links between this machine's GPUs, with no model. Exits with 1 if one is slow or wrong."""
    from hostler_engine.core.doctor import run_doctor  # This is slow to import.

    os.environ.setdefault("HOSTLER_LOG_LEVEL", "ERROR")
    configure_logging()
    run_doctor(ranks, on_cpu=cpu)


class QuantizedFormat(StrEnum):
    EXL3 = "exl3"
    QPN8 = "qpn8"


@app.command()
def quantize(
    model: Annotated[
        str, typer.Argument(help="A model in 16 or 32 bits: a folder, or owner/name on the hub.")
    ],
    out: Annotated[
        Path, typer.Option(help="A new folder, or that of an interrupted run, which then resumes.")
    ],
    format: Annotated[
        QuantizedFormat, typer.Option(help="qpn8 is FP8 with a scale for each row.")
    ] = QuantizedFormat.EXL3,
    bits: Annotated[
        float | None,
        typer.Option(help="Mean bits for an EXL3 weight, from 2 to 8, such as 3.25.", show_default="6"),
    ] = None,
    revision: Annotated[str | None, typer.Option(help="Branch, tag or commit on the hub.")] = None,
    report: Annotated[
        bool, typer.Option(help="Run both checkpoints, and report the KL between them.")
    ] = True,
) -> None:
    """Save a quantized checkpoint, made on the GPU where there is one."""
    if format == QuantizedFormat.QPN8 and bits not in (None, 8):
        raise typer.BadParameter("qpn8 has 8. Use --format exl3 for fewer.", param_hint="--bits")
    if bits is not None and not 2 <= bits <= 8:
        raise typer.BadParameter("must be from 2 to 8.", param_hint="--bits")
    from hostler_engine.quantize import command  # This is slow to import.

    os.environ.setdefault("HOSTLER_LOG_LEVEL", "WARNING")
    configure_logging()
    default_bits = 8 if format == QuantizedFormat.QPN8 else OnlineQuantization().bits
    try:
        command.quantize(model, revision, f"online.{format}", bits or default_bits, out, measure=report)
    except HostlerError as error:
        sys.exit(f"Error: {error.message}")
    except OSError as error:
        sys.exit(f"Error: {error}. Mend that and run the command again; it resumes.")
    except KeyboardInterrupt:
        print("Interrupted. Run the command again to resume.", file=sys.stderr)
        raise typer.Exit(130) from None


@app.command()
def purge(
    folder: Annotated[
        Path | None,
        typer.Argument(
            help="kvCache.nvme.path, or a folder below it. In a pod: /var/lib/hostler/nvme.",
            show_default="the folder of hostler serve",
        ),
    ] = None,
) -> None:
    """Delete the NVMe tier's entries in and below a folder. Other files stay."""
    folder = folder or cache_folder().expanduser() / "kv"
    try:
        count, size = purge_entries(folder)
    except OSError as error:
        sys.exit(f"Error: Cannot purge {error.filename}: {error.strerror}.")
    print(f"Deleted {count} entries ({size / 2**20:.1f} MiB) from {folder}.")


def write_failure(path: Path | None, reason: Reason, message: str) -> None:
    """Writes the termination log, from which the operator learns why the container ended."""
    if path is None:
        return
    while len(report := _encode_failure(reason, message)) > _TERMINATION_LOG_BYTES:
        message = message[: len(message) * 3 // 4] + "…"
    try:
        path.write_bytes(report)
    except OSError as error:
        logger.warning("Cannot write the termination log %s: %s", path, error.strerror)


def _encode_failure(reason: Reason, message: str) -> bytes:
    printable = message.encode(errors="replace").decode()
    return FailureReport(reason=reason, message=printable).model_dump_json().encode()


def main() -> None:
    with contextlib.suppress(KeyboardInterrupt):
        app(prog_name="hostler-engine")
