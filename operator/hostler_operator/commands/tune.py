# SPDX-License-Identifier: Apache-2.0
"""`hostler tune`: its options, and what it leaves: a table, a plot, evidence and a manifest."""

import asyncio
import os
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from pydantic import TypeAdapter, ValidationError

from hostler_api.api_keys import KEY_VARIABLE
from hostler_api.deployment import DeploymentSpec, InferenceDeployment
from hostler_api.durations import PositiveDuration, seconds
from hostler_api.engine_settings import LOSSY_ROUTES
from hostler_api.errors import HostlerError
from hostler_api.kv_cache_settings import KVDType
from hostler_api.reasons import Reason
from hostler_api.signals import STOP_SIGNALS, handle_signals
from hostler_operator import __version__
from hostler_operator.commands.local_engine import plan_launch
from hostler_operator.commands.operator import DefaultsFile
from hostler_operator.commands.qualification_io import CasesOption, check_writable, config_map_error
from hostler_operator.commands.rollout import Namespace
from hostler_operator.commands.start_output import StartOutput
from hostler_operator.files import write_file
from hostler_operator.manifests import parse_deployments, read_defaults
from hostler_operator.parsing.limits import read_bytes
from hostler_operator.qualify.evidence import digest
from hostler_operator.qualify.suite import Suite
from hostler_operator.tune.goal import Goal, Objective
from hostler_operator.tune.manifest_edit import edit_manifest
from hostler_operator.tune.plot import plot_search
from hostler_operator.tune.report import format_search
from hostler_operator.tune.request_log import MAX_CLIENTS, read_workload
from hostler_operator.tune.search import Search
from hostler_operator.tune.state import State
from hostler_operator.tune.trials import Outcome
from hostler_operator.tune.workload import PRESETS

_REPORT = "report.md"
_PLOT = "plot.svg"
_START_EVIDENCE = "start.json"
_WINNER_EVIDENCE = "winner.json"
_INTERRUPTED = 130
_LOSSY_CACHE_TYPES = [name for name in get_args(KVDType) if name != "auto"]
_MAX_TOKENS = 2**24


def tune(
    file: Annotated[
        Path, typer.Option("--file", "-f", help="The starting manifest. It is never written to.")
    ],
    out: Annotated[Path, typer.Option(help="Write the tuned manifest here, and the report beside it.")],
    budget: Annotated[str, typer.Option(help="How long to search, such as 15m or 1h30m.")] = "1h",
    workload: Annotated[str | None, typer.Option(help="agent, chat or batch.", show_default="agent")] = None,
    request_log: Annotated[
        Path | None, typer.Option(help="Take the workload from this log of an engine.")
    ] = None,
    clients: Annotated[
        int | None, typer.Option(min=1, max=MAX_CLIENTS, help="Requests at once. For throughput, the most.")
    ] = None,
    prompt_tokens: Annotated[
        int | None, typer.Option(min=1, max=_MAX_TOKENS, help="Scale the workload's prompts to this mean.")
    ] = None,
    output_tokens: Annotated[
        int | None, typer.Option(min=1, max=_MAX_TOKENS, help="Scale its answers to this mean.")
    ] = None,
    objective: Annotated[
        Objective | None,
        typer.Option(
            help="A user's tokens a second, or the total.", show_default="speed, but throughput for batch"
        ),
    ] = None,
    max_first_token: Annotated[
        str | None, typer.Option(help="Bound the 95th percentile of the wait for a first token, such as 2s.")
    ] = None,
    max_token_gap: Annotated[
        str | None, typer.Option(help="Bound the 99th percentile of a stream's pauses, such as 100ms.")
    ] = None,
    min_context: Annotated[
        int | None,
        typer.Option(
            min=16, max=_MAX_TOKENS, help="Tokens that one sequence must fit.", show_default="the start's"
        ),
    ] = None,
    lossy: Annotated[
        list[str] | None,
        typer.Option(help="Also try this cache type (fp8, nvfp4) or lossy route. May be repeated."),
    ] = None,
    cases: CasesOption = None,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Search in a Job, on the cluster's GPUs.")
    ] = False,
    namespace: Namespace = None,
    operator_namespace: Annotated[str, typer.Option(help="Where to find the chart's defaults.")] = "hostler",
    defaults: DefaultsFile = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show each local engine's log.")] = False,
) -> None:
    """Find the fastest settings that pass the gates against a manifest. Run it again to resume."""
    for is_wrong, complaint in (
        (workload and request_log, "Give either --workload or --request-log."),
        (workload not in (None, *PRESETS), f"--workload is {workload!r:.80}. Choose {', '.join(PRESETS)}."),
        (not cluster and (namespace or defaults), "--namespace and --defaults need --cluster."),
    ):
        if is_wrong:
            raise HostlerError(Reason.INVALID_CONFIG, complaint)
    budget_seconds = _seconds("--budget", budget)
    content = read_bytes(file)
    deployment = _tunable_deployment(content, file)
    inputs = (Path("/dev/stdin") if str(file) == "-" else file, cases, request_log, defaults)
    folder = _results_folder(out, inputs)
    traffic = read_workload(request_log) if request_log else PRESETS[workload or "agent"]
    objective = objective or (Objective.THROUGHPUT if workload == "batch" else Objective.SPEED)
    asked = list(dict.fromkeys(lossy or []))
    goal = Goal.model_validate(
        {
            "workload": traffic.resized(
                clients=clients, prompt_tokens=prompt_tokens, output_tokens=output_tokens
            ),
            "objective": objective,
            "max_clients": clients,
            "max_first_token": _seconds("--max-first-token", max_first_token) if max_first_token else None,
            "max_token_gap": _seconds("--max-token-gap", max_token_gap) if max_token_gap else None,
            "min_context": min_context,
            "cache_types": [name for name in asked if name in _LOSSY_CACHE_TYPES],
            "lossy_routes": [name for name in asked if name not in _LOSSY_CACHE_TYPES],
        }
    )
    _check_goal(goal, deployment.spec)
    settings = deployment.spec.qualification
    if settings.cases is not None and cases is None and not cluster:
        raise config_map_error("cases")
    own_cases = read_bytes(cases) if cases else None
    suite = asyncio.run(Suite(settings, own_cases, origin=str(cases)).validated())
    launch = None if cluster else plan_launch(deployment, {KEY_VARIABLE: "replaced", **os.environ})
    chart_defaults = read_defaults(defaults) if defaults else None

    spec = deployment.spec.model_dump(mode="json", exclude_unset=True)
    identity = digest([__version__, spec, goal.model_dump(mode="json"), suite.digest, cluster])
    state = State(folder / "state")
    output = StartOutput(is_verbose=verbose)
    with state.held(identity):
        outcome = state.outcome()
        if outcome is None or outcome.budget_seconds != budget_seconds:
            if launch is not None:
                from hostler_operator.commands.tune_machine import LocalMachine, check_gpus_are_free

                check_gpus_are_free(deployment.spec.parallelism.ranks, launch.environment)
                machine = LocalMachine(launch.config, deployment.spec, launch.environment, suite, output)
                search = Search(machine, goal, settings, budget_seconds, state, output).run()
            else:
                from hostler_operator.commands.tune_cluster import ClusterSearch

                remote = ClusterSearch(deployment, goal, budget_seconds, own_cases, identity, state, output)
                search = remote.run(namespace, chart_defaults, operator_namespace)
            outcome = _until_stopped(search, output)
        _results_folder(out, inputs)  # A link may have changed in an hour.
        _write_results(content, out, folder, goal, state, outcome)
    raise typer.Exit(0 if outcome.meets_bounds else 1)


def tune_job() -> None:
    """Run the search that `hostler tune --cluster` has put into this pod."""
    from hostler_operator.commands.tune_cluster import search_in_pod

    output = StartOutput(is_verbose=False)
    _until_stopped(search_in_pod(output), output)


def _seconds(option: str, text: str) -> float:
    try:
        return seconds(TypeAdapter(PositiveDuration).validate_python(text))
    except ValidationError:
        message = f"{option} is {text!r:.80}. Write a time in whole numbers, such as 1500ms, 15m or 1h30m."
        raise HostlerError(Reason.INVALID_CONFIG, message) from None


def _tunable_deployment(content: bytes, file: Path) -> InferenceDeployment:
    deployment, *others = parse_deployments(content, file)
    spec = deployment.spec
    for is_wrong, complaint in (
        (others, f"{file} holds several deployments; tune takes one."),
        (
            spec.runtime != "Hostler",
            f"spec.runtime is {spec.runtime}, and only Hostler's engine can be tuned.",
        ),
        (
            spec.parallelism.nodes > 1,
            f"spec.parallelism.nodes is {spec.parallelism.nodes}; tune takes one node.",
        ),
    ):
        if is_wrong:
            raise HostlerError(Reason.INVALID_CONFIG, complaint)
    return deployment


def _check_goal(goal: Goal, spec: DeploymentSpec) -> None:
    for route in goal.lossy_routes:
        if route not in LOSSY_ROUTES:
            message = f"--lossy is {route!r:.80}. Choose {', '.join([*_LOSSY_CACHE_TYPES, *LOSSY_ROUTES])}."
            raise HostlerError(Reason.INVALID_CONFIG, message)
    if (goal.cache_types or goal.lossy_routes) and spec.engine.load_format == "Dummy":
        message = (
            "--lossy needs real weights, since the gates cannot see a loss under engine.loadFormat: Dummy."
        )
        raise HostlerError(Reason.INVALID_CONFIG, message)
    if (goal.min_context or 0) > (spec.engine.max_model_len or _MAX_TOKENS):
        cause = f"--min-context is {goal.min_context}, but engine.maxModelLen is {spec.engine.max_model_len}"
        raise HostlerError(Reason.INVALID_CONFIG, f"{cause}, and is not tuned. Raise it, or leave it out.")


def _results_folder(out: Path, inputs: tuple[Path | None, ...]) -> Path:
    """Returns the folder beside `out`. Raises `HostlerError` if a result would overwrite an input."""
    try:
        check_writable(out, *inputs)
        if out.exists() and not out.is_file():
            raise HostlerError(
                Reason.INVALID_CONFIG, f"--out is {out}. Name a file, since results go beside it."
            )
        folder = out.with_name(f"{out.stem}-tuning")
        for path in folder.rglob("*"):
            if not path.is_dir():
                check_writable(path, *inputs)
    except OSError as error:
        raise HostlerError(
            Reason.INVALID_CONFIG, f"Cannot use {error.filename!s:.200}: {error.strerror}."
        ) from None
    return folder


def _until_stopped(search: Coroutine[Any, Any, Outcome], output: StartOutput) -> Outcome:
    async def run() -> Outcome:
        task = asyncio.create_task(search)
        # A second signal must not cut short the stopping of an engine.
        handle_signals(STOP_SIGNALS, lambda _: task.cancelling() or task.cancel())
        return await task

    try:
        return asyncio.run(run())
    except asyncio.CancelledError:
        output.end_progress()
        output.say("Interrupted. Run the same command to resume.")
        raise typer.Exit(_INTERRUPTED) from None
    finally:
        output.end_progress()


def _write_results(
    content: bytes, out: Path, folder: Path, goal: Goal, state: State, outcome: Outcome
) -> None:
    trials = state.trials()
    manifest, keeps_layout = edit_manifest(content, outcome.winner)
    write_file(folder / _REPORT, f"{format_search(trials, goal, outcome, markdown=True)}\n\n![]({_PLOT})\n")
    write_file(folder / _PLOT, plot_search(trials, goal, outcome))
    for name, changes in ((_START_EVIDENCE, {}), (_WINNER_EVIDENCE, outcome.winner)):
        judged = (
            at for at, trial in enumerate(trials) if trial.changes == changes and trial.passed is not None
        )
        write_file(folder / name, state.evidence(next(judged)).to_json())
    write_file(out, manifest)
    typer.echo(f"\n{format_search(trials, goal, outcome)}\n")
    typer.echo(f"The manifest is {out}. The report, the plot and the evidence are in {folder}.")
    if not keeps_layout:
        typer.echo(
            "Its comments and layout are lost, since an alias shares a tuned field, or it is not UTF-8."
        )
