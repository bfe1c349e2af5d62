# SPDX-License-Identifier: Apache-2.0
"""`hostler serve`: starts one engine, qualifies it on loopback, and only then opens the public port."""

import asyncio
import os
import signal
import socket
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer

from hostler_api.api_keys import KEY_VARIABLE
from hostler_api.deployment import InferenceDeployment
from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_api.reports import EngineReport
from hostler_api.signals import STOP_SIGNALS, handle_signals
from hostler_operator.commands.local_engine import Launch, LocalEngine, bind_port, deployment_of, plan_launch
from hostler_operator.commands.qualification_io import (
    BaselineOption,
    CasesOption,
    OutOption,
    api_key,
    check_writable,
    config_map_error,
    describe_last_gate,
    read_baseline,
    read_suite,
    save_run,
    subject_of,
)
from hostler_operator.commands.serve_flags import engine_environment, manifest_of, with_flags
from hostler_operator.commands.start_output import (
    StartOutput,
    describe_engine,
    private_client,
    serving_message,
    wait_until_ready,
)
from hostler_operator.manifests import read_deployments
from hostler_operator.parsing.yaml_loader import dump_document
from hostler_operator.qualify.evidence import Evidence, Subject
from hostler_operator.qualify.report import format_report
from hostler_operator.qualify.runner import qualify
from hostler_operator.qualify.suite import Suite
from hostler_operator.qualify.transport import Endpoint, InterruptionError
from hostler_operator.qualify.verdict import judge
from hostler_operator.vllm.command_line import CommandLine

_ATTEMPTS = 3
_LOG_LEVEL_VARIABLE = "HOSTLER_LOG_LEVEL"
_OTHER_FORWARDED_SIGNALS = (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class _Qualification:
    """What the engine must pass before its port opens, and where the evidence goes."""

    suite: Suite
    subject: Subject
    baseline: Evidence | None
    baseline_file: Path | None
    out: Path | None


def serve(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(help="owner/name, its page on the hub, s3://, oci://, or a folder."),
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="A manifest, or - for standard input.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    cases: CasesOption = None,
    baseline: BaselineOption = None,
    out: OutOption = None,
    skip_qualification: Annotated[
        bool, typer.Option("--skip-qualification", help="Open the port at once.")
    ] = False,
    print_manifest: Annotated[
        bool, typer.Option("--print-manifest", help="Print the command as a manifest, and start nothing.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show the engine's whole log, with each kernel's route.")
    ] = False,
) -> None:
    """Serve a model or a manifest here, once it has passed the gates. It takes vLLM's flags too."""
    line: CommandLine = context.obj
    deployment = with_flags(_deployment(model, file), line)
    environment = engine_environment(line, os.environ)
    for note in line.notes:
        typer.echo(note, err=True)
    if print_manifest:
        manifest, notes = manifest_of(deployment, line, environment, is_new=file is None)
        for note in notes:
            typer.echo(note, err=True)
        typer.echo(dump_document(manifest), nl=False)
        return
    launch = plan_launch(deployment, environment)
    over_pod_env = line.variables | ({_LOG_LEVEL_VARIABLE: "DEBUG"} if verbose else {})
    launch = replace(launch, environment=launch.environment | over_pod_env)
    if KEY_VARIABLE in launch.environment and api_key(launch.environment) is None:
        message = f"The API key is empty, or is not plain text. Correct --api-key or {KEY_VARIABLE}."
        raise HostlerError(Reason.INVALID_CONFIG, message)
    settings = deployment.spec.qualification
    qualification = None
    if settings.enabled and not skip_qualification:
        if settings.cases is not None and cases is None:
            raise config_map_error("cases")
        if settings.baseline is not None and baseline is None:
            raise config_map_error("baseline")
        suite = read_suite(settings, cases)
        qualification = _Qualification(
            suite=suite,
            subject=subject_of(deployment.spec),
            baseline=read_baseline(baseline, suite) if baseline else None,
            baseline_file=baseline,
            out=out,
        )
    elif cases or baseline or out:
        raise HostlerError(
            Reason.INVALID_CONFIG, "--cases, --baseline and --out need qualification, which is off."
        )
    if out:
        check_writable(out, file, cases)
    if launch.unused_fields:
        typer.echo(f"Only a cluster applies: {', '.join(launch.unused_fields)}", err=True)
    raise typer.Exit(asyncio.run(_run_engine(launch, bind_port(host, port), qualification)))


def _deployment(model: str | None, file: Path | None) -> InferenceDeployment:
    if model is not None and file is None:
        return deployment_of(model)
    if file is None or model is not None:
        order = "" if model else " MODEL goes before any flag that takes several values."
        raise HostlerError(Reason.INVALID_CONFIG, f"Give either MODEL or -f FILE.{order}")
    deployment, *others = read_deployments(file)
    if others:
        raise HostlerError(Reason.INVALID_CONFIG, f"{file} holds several deployments; serve takes one.")
    return deployment


async def _run_engine(launch: Launch, public: socket.socket, qualification: _Qualification | None) -> int:
    """Returns the engine's exit status. Raises `HostlerError` if it does not qualify."""
    with tempfile.TemporaryDirectory(prefix="hostler-") as folder:
        config = Path(folder) / "engine.json"
        config.write_text(launch.config.to_json())
        output = StartOutput(is_verbose=bool(launch.environment.get(_LOG_LEVEL_VARIABLE)))
        engine = await LocalEngine.start(config, launch.environment, output.relay)
        opening = asyncio.create_task(_Start(engine, launch, output).run(public, qualification))
        engine.exit_status.add_done_callback(lambda _: opening.cancel())
        stopped = False

        def forward(number: signal.Signals) -> None:
            nonlocal stopped
            if number in STOP_SIGNALS:
                stopped = True
                opening.cancel()
            engine.send_signal(number)

        handle_signals((*STOP_SIGNALS, *_OTHER_FORWARDED_SIGNALS), forward)
        await asyncio.wait([opening])
        output.end_progress()
        if not opening.cancelled() and (error := opening.exception()):
            engine.send_signal(signal.SIGINT)
            await engine.exit_status
            raise error
        status = await engine.exit_status
        # A signal that comes before the engine's handlers are in place kills it, which is as good.
        return 0 if stopped and status - 128 in STOP_SIGNALS else status


class _Start:
    """Takes a new engine through its loading and the gates, on a private port, to the public one."""

    def __init__(self, engine: LocalEngine, launch: Launch, output: StartOutput) -> None:
        self._engine = engine
        self._model = launch.config.model
        self._key = api_key(launch.environment)
        self._output = output

    async def run(self, public: socket.socket, qualification: _Qualification | None) -> None:
        output = self._output
        output.show_progress("Starting the engine")
        private_url = self._engine.listen_on(bind_port("127.0.0.1", 0))
        public_url = self._engine.listen_on(public) if qualification is None else None
        async with private_client(private_url, self._key) as http:
            report, path, body = await self._wait_until_ready(http)
            output.end_progress()
            output.say(describe_engine(report, output.seconds))
            if qualification is not None:
                engine = self._engine
                endpoint = Endpoint(
                    private_url, self._model.names, self._key, engine.read_log, token=engine.token
                )
                self._judge(await self._run_gates(http, endpoint, qualification), qualification)
        url = public_url or self._engine.listen_on(public)
        output.say(serving_message(url, path, body, has_key=self._key is not None))
        output.serving_since = output.seconds

    async def _wait_until_ready(self, http: httpx.AsyncClient) -> tuple[EngineReport, str, dict[str, Any]]:
        return await wait_until_ready(
            http, self._model.names[0], partial(self._output.show_phase, self._model.source)
        )

    async def _run_gates(
        self, http: httpx.AsyncClient, endpoint: Endpoint, qualification: _Qualification
    ) -> Evidence:
        """Resumes the run if the engine restarts during it. The audit then reports that restart."""
        output = self._output
        saved: Evidence | None = None

        async def save(evidence: Evidence) -> None:
            nonlocal saved
            saved = evidence
            if not output.is_terminal:
                output.say(describe_last_gate(evidence))
            elif evidence.pending:
                count = f"{len(evidence.gates) + 1}/{len(evidence.planned)}"
                output.show_progress(f"Gate {count}", evidence.pending[0])

        for attempt in range(_ATTEMPTS):
            if attempt:
                await self._wait_until_ready(http)
            output.say("Qualifying the engine before its port opens (--skip-qualification does not)")
            try:
                return await qualify(
                    endpoint, qualification.suite, subject=qualification.subject, resume=saved, save=save
                )
            except InterruptionError as error:
                cause = str(error)
        raise HostlerError(
            Reason.QUALIFICATION_FAILED, f"The port stays closed, as the gates cannot finish: {cause}."
        )

    def _judge(self, evidence: Evidence, qualification: _Qualification) -> None:
        """Prints the report and saves the evidence. Raises `HostlerError` unless the engine has passed."""
        verdict = judge(evidence, qualification.baseline, qualification.suite.settings)
        self._output.end_progress()
        self._output.say(f"\n{format_report(evidence, verdict)}\n")
        out = qualification.out
        if out and (note := save_run(out, evidence, verdict, qualification.baseline_file)):
            self._output.say(note)
        if verdict.outcome != "Pass":
            message = f"The port stays closed. {verdict.message} To serve anyway, add --skip-qualification."
            raise HostlerError(Reason.QUALIFICATION_FAILED, message)
