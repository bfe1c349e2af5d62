# SPDX-License-Identifier: Apache-2.0
"""The options of `hostler operator`. kopf and the Kubernetes client load only when it runs."""

import asyncio
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from hostler_api.errors import HostlerError
from hostler_api.garbage import lasting_imports
from hostler_api.reasons import Reason
from hostler_api.references import DNS_LABEL, DNS_NAME
from hostler_operator.manifests import parse, read_defaults
from hostler_operator.settings import Concurrency, Timers
from hostler_operator.telemetry.logs import configure_logging

DefaultsFile = Annotated[Path | None, typer.Option(help="A YAML file that holds the chart's `defaults`.")]


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def operator(
    namespace: Annotated[
        list[str] | None, typer.Option("--namespace", "-n", help="Watch only this one. May be repeated.")
    ] = None,
    defaults: DefaultsFile = None,
    lease: Annotated[
        str | None, typer.Option(metavar="NAMESPACE/NAME", help="Act only while holding this Lease.")
    ] = None,
    passes: Annotated[
        int, typer.Option(min=1, help="Most deployments reconciled at once.")
    ] = Concurrency.passes,
    scrapes: Annotated[int, typer.Option(min=1, help="Most replicas scraped at once.")] = Concurrency.scrapes,
    qualifications: Annotated[
        int, typer.Option(min=1, help="Most replicas examined at once.")
    ] = Concurrency.qualifications,
    timer: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=DURATION", help="Set one of the chart's `timers`. May be repeated."),
    ] = None,
    health_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Answer /healthz and /readyz here.")
    ] = None,
    metrics_port: Annotated[int | None, typer.Option(min=1, max=65535, help="Answer /metrics here.")] = None,
    log_level: Annotated[LogLevel, typer.Option(help="The least that is logged.")] = LogLevel.INFO,
    log_format: Annotated[LogFormat, typer.Option(help="How a line is written.")] = LogFormat.TEXT,
) -> None:
    """Run the operator. Outside a cluster it uses KUBECONFIG."""
    if lease is not None and not re.fullmatch(f"{DNS_LABEL}/{DNS_NAME}", lease):
        raise HostlerError(Reason.INVALID_CONFIG, f"--lease must be NAMESPACE/NAME, and is {lease!r}.")
    timers = parse(Timers, dict(item.partition("=")[::2] for item in timer or []), "--timer")
    with lasting_imports():
        from hostler_operator.controller.manager import Manager

    configure_logging(log_level.upper(), as_json=log_format == LogFormat.JSON)
    manager = Manager(
        namespaces=namespace or [],
        defaults=read_defaults(defaults),
        concurrency=Concurrency(passes=passes, scrapes=scrapes, qualifications=qualifications),
        timers=timers,
        lease=lease,
    )
    asyncio.run(manager.run(health_port, metrics_port))
