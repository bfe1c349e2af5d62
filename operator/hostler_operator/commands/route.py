# SPDX-License-Identifier: Apache-2.0
"""`hostler route` and `hostler gateway`, which the pods of routers and gateways run."""

import os
from pathlib import Path
from typing import Annotated

import typer

from hostler_api.api_keys import TOKEN_VARIABLE
from hostler_api.gateway_config import ADMIN_PORT
from hostler_operator.resources.metadata import PORT
from hostler_operator.telemetry.logs import configure_logging


def route(
    replicas: Annotated[str, typer.Option(help="A name that resolves to every serving replica.")],
    fallback: Annotated[str, typer.Option(help="A plain Service in front of them.")],
    port: Annotated[int, typer.Option(min=1, max=65535, help="Theirs, and the router's.")] = PORT,
) -> None:
    """Send each conversation to the replica that has its prefix. Token: HOSTLER_INTERNAL_TOKEN."""
    import uvloop

    from hostler_operator.router.proxy import serve

    configure_logging("INFO", as_json=True)
    uvloop.run(serve(replicas, fallback, port, os.environ.get(TOKEN_VARIABLE)))


def gateway(
    config: Annotated[Path, typer.Option(help="The models and keys, as the operator writes them.")],
    host: Annotated[str | None, typer.Option(help="The address to listen on. Default: all.")] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port of the API.")] = PORT,
    admin_port: Annotated[
        int, typer.Option(min=1, max=65535, help="That of metrics and activity.")
    ] = ADMIN_PORT,
) -> None:
    """Serve many deployments on one port, by the model that each request names."""
    import uvloop

    from hostler_operator.router.gateway_process import serve

    configure_logging("INFO", as_json=True)
    uvloop.run(serve(config, host, port, admin_port))
