# SPDX-License-Identifier: Apache-2.0
"""`hostler verify` and `hostler compare`."""

import asyncio
import os
from pathlib import Path
from typing import Annotated, NoReturn

import httpx
import typer

from hostler_api.api_keys import TOKEN_VARIABLE
from hostler_api.errors import HostlerError
from hostler_api.qualification_settings import QualificationSettings
from hostler_api.reasons import Reason
from hostler_operator.commands.qualification_io import (
    BaselineOption,
    CasesOption,
    OutOption,
    api_key,
    check_writable,
    config_map_error,
    read_baseline,
    read_evidence,
    read_log_file,
    read_suite,
    save_run,
    show_progress,
    subject_of,
)
from hostler_operator.manifests import parse, read_deployments
from hostler_operator.qualify.evidence import Evidence
from hostler_operator.qualify.lm_eval import with_lm_eval
from hostler_operator.qualify.report import format_report
from hostler_operator.qualify.runner import qualify
from hostler_operator.qualify.token_scores import MAX_TOKENS
from hostler_operator.qualify.transport import Endpoint, InterruptionError
from hostler_operator.qualify.verdict import Verdict, judge

_EXIT_STATUS = {"Pass": 0, "Fail": 1, "NotComparable": 2}

ManifestOption = Annotated[
    Path | None, typer.Option("--file", "-f", help="Use this manifest's spec.qualification.")
]
MarkdownOption = Annotated[bool, typer.Option("--markdown", help="Print the result as Markdown.")]


def verify(
    url: Annotated[str, typer.Argument(help="An OpenAI-compatible server, such as http://127.0.0.1:8000.")],
    out: OutOption = None,
    file: ManifestOption = None,
    model: Annotated[list[str] | None, typer.Option(help="A name that must answer. May be repeated.")] = None,
    needles: Annotated[list[int] | None, typer.Option(help="A length in tokens. May be repeated.")] = None,
    long_passage: Annotated[
        int | None, typer.Option(min=0, max=MAX_TOKENS, help="The long passage's length in tokens.")
    ] = None,
    full_performance: Annotated[
        bool, typer.Option("--full-performance", help="Time the whole matrix.")
    ] = False,
    cases: CasesOption = None,
    lm_eval: Annotated[Path | None, typer.Option(help="Add lm-eval's output folder to the record.")] = None,
    log: Annotated[Path | None, typer.Option(help="The server's log file, for the audit.")] = None,
    baseline: BaselineOption = None,
    gate: Annotated[list[str] | None, typer.Option(help="Run only this gate. May be repeated.")] = None,
    markdown: MarkdownOption = False,
) -> None:
    """Run the gates on any OpenAI-compatible server. Exits 0 if it passes, else 1. Key: HOSTLER_API_KEY."""
    spec = read_deployments(file)[0].spec if file else None
    if spec is not None and spec.qualification.cases is not None and cases is None:
        raise config_map_error("cases")
    if spec is not None and spec.qualification.baseline is not None and baseline is None:
        typer.echo(
            "spec.qualification.baseline is a ConfigMap, and is not read. Use --baseline FILE.", err=True
        )
    fields = spec.qualification.model_dump(include=set(QualificationSettings.model_fields)) if spec else {}
    if needles:
        fields["needles"] = {"tokens": needles}
    if long_passage is not None:
        fields["longPassage"] = {"tokens": long_passage}
    if full_performance:
        fields["performance"] = "Full"
    settings = parse(QualificationSettings, fields, "--needles")
    suite = read_suite(settings, cases)
    baseline_evidence = read_baseline(baseline, suite) if baseline else None
    # Whatever could go wrong with a file is found before the run, which may take an hour.
    if lm_eval:
        with_lm_eval(None, lm_eval)
    if log:
        read_log_file(log)
    if out:
        check_writable(out, file, cases, log)

    async def read_log() -> str:
        return read_log_file(log) if log else ""

    endpoint = Endpoint(
        _validate_url(url),
        names=model or (spec.model.names if spec else None) or (),
        key=api_key(os.environ),
        read_log=read_log if log else None,
        use_proxy=True,
        token=os.environ.get(TOKEN_VARIABLE),
    )
    subject = subject_of(spec) if spec else None
    try:
        evidence = asyncio.run(qualify(endpoint, suite, subject=subject, save=show_progress, gates=gate))
    except InterruptionError as error:
        hint = " Set it in HOSTLER_API_KEY." if "API key" in str(error) else ""
        raise HostlerError(Reason.INVALID_CONFIG, f"No verdict on {url}: {error}.{hint}") from None
    if lm_eval:
        evidence = with_lm_eval(evidence, lm_eval)
    verdict = judge(evidence, baseline_evidence, settings)
    if out and (note := save_run(out, evidence, verdict, baseline)):
        typer.echo(note, err=True)
    _report_and_exit(evidence, verdict, markdown)


def compare(
    baseline: Annotated[Path, typer.Argument(help="The reference: a record, or lm-eval's output folder.")],
    candidate: Annotated[Path, typer.Argument(help="What is judged against it.")],
    file: ManifestOption = None,
    tolerance: Annotated[float | None, typer.Option(min=0, max=1, help="How far a score may fall.")] = None,
    markdown: MarkdownOption = False,
) -> None:
    """Judge one record against another. Exits 0 if it is no worse, 1 if it is, 2 if they do not compare."""
    try:
        settings = read_deployments(file)[0].spec.qualification if file else QualificationSettings()
        before = read_evidence(baseline)
        now = read_evidence(candidate)
    except HostlerError as error:
        typer.echo(f"hostler: {error.message}", err=True)
        raise typer.Exit(_EXIT_STATUS["NotComparable"]) from None
    if tolerance is not None:
        tolerances = settings.tolerances.model_copy(update={"score": tolerance})
        settings = settings.model_copy(update={"tolerances": tolerances})
    _report_and_exit(now, judge(now, before, settings, whole=True), markdown)


def _report_and_exit(evidence: Evidence, verdict: Verdict, markdown: bool) -> NoReturn:
    typer.echo(format_report(evidence, verdict, markdown=markdown))
    raise typer.Exit(_EXIT_STATUS[verdict.outcome])


def _validate_url(url: str) -> str:
    """The error does not quote the address, which may hold a password."""
    try:
        parts = httpx.URL(url if "://" in url else f"http://{url}")
        has_valid_port = parts.port is None or parts.port < 2**16
        if parts.scheme in ("http", "https") and parts.host and has_valid_port and not parts.userinfo:
            return str(parts)
    except httpx.InvalidURL:
        pass
    raise HostlerError(
        Reason.INVALID_CONFIG, "Give the server as http://HOST:PORT, and its key in HOSTLER_API_KEY."
    )
