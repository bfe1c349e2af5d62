# SPDX-License-Identifier: Apache-2.0
"""`hostler status`, `promote`, `approve` and `rollback`. The Kubernetes client loads only when one runs."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_operator.control import snapshot

Name = Annotated[str, typer.Argument(help="The InferenceDeployment.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="Default: that of the kubeconfig.")]


def status(
    name: Name,
    namespace: Namespace = None,
    revision: Annotated[
        str | None, typer.Option(help="Show this one's evidence. Default: the target's.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    out: Annotated[Path | None, typer.Option(help="Also save the evidence, for `hostler compare`.")] = None,
) -> None:
    """Show a deployment's revisions, verdicts and health, and what to do next."""
    from hostler_operator.cluster.session import look
    from hostler_operator.control.screen import status_screen

    seen = asyncio.run(look(name, namespace))
    typer.echo(status_screen(seen, revision, markdown))
    if out is not None:
        _save_evidence(seen, seen.kept(revision or seen.target), out)


def promote(
    name: Name,
    reason: Annotated[str, typer.Option(help="Why. It is kept with the verdict that it overrides.")],
    namespace: Namespace = None,
) -> None:
    """Let the target revision serve, whatever its verdict."""
    _request(name, namespace, partial(snapshot.promotion, reason=reason))


def approve(name: Name, namespace: Namespace = None) -> None:
    """Let the rollout of the target revision stop the last serving replica."""
    _request(name, namespace, snapshot.approval)


def rollback(
    name: Name,
    namespace: Namespace = None,
    to: Annotated[
        str | None, typer.Option(help="A kept revision. Default: the one that served before.")
    ] = None,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="End a rollback, and follow the spec again.")
    ] = False,
) -> None:
    """Return to a kept revision, with no change to the spec."""
    _request(name, namespace, partial(snapshot.rollback, to=to, cancel=cancel))


def _request(
    name: str, namespace: str | None, ask: Callable[[snapshot.Snapshot], tuple[snapshot.Annotations, str]]
) -> None:
    from hostler_operator.cluster.session import request

    typer.echo(asyncio.run(request(name, namespace, ask)))


def _save_evidence(seen: snapshot.Snapshot, revision: str, out: Path) -> None:
    if (evidence := seen.dossiers[revision].evidence) is None:
        raise HostlerError(Reason.INVALID_CONFIG, f"{revision} has no evidence to save.")
    try:
        out.write_text(evidence.to_json())
    except OSError as error:
        raise HostlerError(Reason.INVALID_CONFIG, f"Cannot write {out}: {error.strerror}.") from None
