# SPDX-License-Identifier: Apache-2.0
"""Does speculation pay where text is copied, and cost nothing where it is not? `make bench-speculation`.

Real weights edit files and write prose, with and without drafts. Then a model with a draft layer, on dummy
weights, steps with and without a tool grammar. Engines run in this process, under the real scheduler.
"""

import argparse
import base64
import bisect
import calendar
import colorsys
import difflib
import gc
import heapq
import inspect
import json
import statistics
import sys
import tempfile
import textwrap
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks import published
from benchmarks.chat_model import write_chat_model
from benchmarks.client import BenchmarkError
from hostler_api.engine_config import EngineConfig
from hostler_engine.core.engine_core import StepLoop
from hostler_engine.core.grammar import GrammarCompiler
from hostler_engine.protocol.messages import Submit
from hostler_engine.protocol.sampling import Sampling
from hostler_engine.scheduler.scheduler import Scheduler
from hostler_engine.scheduler.sequence import Constraint
from hostler_engine.server.chat_formats.syntaxes.registry import find_syntax
from hostler_engine.server.structured_output import GrammarBuilder, ToolParameters
from hostler_engine.server.tokenizer import Tokenizer
from hostler_engine.tokenizer_loader import load_tokenizer
from hostler_engine.worker.startup import start_worker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OFF = {"method": "None"}
# The least speed, as a multiple of that without drafts, or without the grammar.
TARGETS = {"edit-c1": 4.0, "edit-c8": 3.0, "prose-c1": 0.97, "prose-c8": 0.97, "prose-c64": 0.97}
GRAMMAR_TARGET = 0.95

_MODULES = (heapq, bisect, colorsys, textwrap, calendar, base64, difflib, statistics)
_TOPICS = ("a lighthouse", "a flood", "a chess game", "a night train", "a bakery", "bees", "a map", "winter")
_WITH_DRAFT_LAYER = published.QWEN3_8_27B | {"num_hidden_layers": 12, "dtype": "bfloat16", "eos_token_id": 2}
_MINIATURE = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "vocab_size": 512,
}
_TOOL = {"properties": {"content": {"type": "string"}}, "required": ["content"]}


class Job(NamedTuple):
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    constraint: Constraint | None = None


class Figures(NamedTuple):
    """Both count from when every sequence has its first token."""

    tokens_per_second: float
    tokens_per_step: float  # for one sequence


class Engine:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        model = {"source": f"file://{folder}", "names": ["bench"]}
        started_at = time.perf_counter()
        worker = start_worker(EngineConfig.model_validate({"version": 1, "model": model} | settings), folder)
        self.description = (
            f"{worker.report.speculation}: {worker.report.device}, "
            f"started in {time.perf_counter() - started_at:.1f} s "
            f"with {len(worker.steps.graphs.shapes)} shapes of graphs"
        )
        self._scheduler = Scheduler(worker.report.capacity)
        self._loop = StepLoop(self._scheduler, worker, None)

    def run(self, jobs: Sequence[Job]) -> Figures:
        for number, job in enumerate(jobs):
            # With a salt of its own, a sequence cannot draft from the same answer of an earlier run.
            submit = Submit(number, job.prompt, job.max_tokens, job.sampling, cache_salt=uuid.uuid4().hex)
            self._scheduler.add(submit, job.constraint)
        prefilling = set(range(len(jobs)))
        began_at = time.perf_counter()
        counts = []
        while not self._scheduler.idle:
            self._loop.step()
            outputs = self._scheduler.take_outputs()
            if errors := [output.error for output in outputs if output.error]:
                raise BenchmarkError(errors[0])
            if prefilling:
                prefilling -= {output.id for output in outputs}
                began_at = time.perf_counter()
            else:
                counts += [len(output.tokens) for output in outputs]
        if not counts:
            raise BenchmarkError("no sequence went on after the prefills. Raise --tokens")
        return Figures(sum(counts) / (time.perf_counter() - began_at), statistics.fmean(counts))

    def measure(self, make_jobs: Callable[[], Sequence[Job]], repeats: int) -> Figures:
        """Returns the run of the median speed."""
        return sorted(self.run(make_jobs()) for _ in range(repeats))[repeats // 2]


class Workloads:
    def __init__(self, folder: Path, max_tokens: int) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        self._max_tokens = max_tokens
        by_module = ([inspect.getsource(each) for each in _functions_of(module)] for module in _MODULES)
        self._files = [
            source for sources in by_module for source in sources if 15 <= source.count("\n") <= 45
        ]

    def edit(self, number: int) -> Job:
        """A function of Python's library is written out again, greedily, with a small change."""
        source = self._files[number % len(self._files)]
        request = f"Rename this function to `renamed`, and show all of it.\n\n```python\n{source}```"
        prompt = self._prompt(request, answer_start="```python\ndef renamed(")
        # Past the file's end a small model repeats itself, which would flatter lookup.
        max_tokens = min(self._max_tokens, len(self._encode(source.partition("(")[2])))
        return Job(prompt, max_tokens, Sampling(stop_tokens=(self._tokenizer.eos_token_id,)))

    def prose(self, number: int) -> Job:
        prompt = self._prompt(f"Write a long story about {_TOPICS[number % len(_TOPICS)]}.")
        endless = {self._tokenizer.eos_token_id: -100.0}
        return Job(
            prompt, self._max_tokens, Sampling(temperature=1, top_p=0.95, seed=number, logit_bias=endless)
        )

    def _prompt(self, request: str, answer_start: str = "") -> list[int]:
        messages = [{"role": "user", "content": request}]
        text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self._encode(f"{text}{answer_start}")

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))


def _functions_of(module: Any) -> list[Any]:
    members = inspect.getmembers(module, inspect.isfunction)
    return [function for _, function in members if function.__module__ == module.__name__]


def _report(row: str, figures: Figures, baseline: Figures | None, target: float | None) -> bool:
    """Prints a row, and returns whether it meets its target."""
    line = f"  {row:14}{figures.tokens_per_second:10,.0f} tokens/s{figures.tokens_per_step:7.2f} a step"
    is_met = True
    if baseline is not None:
        ratio = figures.tokens_per_second / baseline.tokens_per_second
        line += f"{ratio:7.2f}x"
        if target is not None:
            is_met = ratio >= target
            line += f"  {'meets' if is_met else 'MISSES'} {target}"
    print(line, flush=True)
    return is_met


def _settings(options: argparse.Namespace, **engine: Any) -> dict[str, Any]:
    """A `speculation` of None is left out, and so to the default."""
    sizes = {"maxModelLen": 2048, "maxSequences": max(options.sequences)}
    engine = {name: value for name, value in engine.items() if value is not None}
    return {"device": options.device, "engine": sizes | {"kernels": {"disable": options.disable}} | engine}


def compare_lookup(options: argparse.Namespace) -> bool:
    """Returns whether every speculating engine meets the targets."""
    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors", "*.jinja"]))
    workloads = Workloads(folder, options.tokens)
    rows = {
        f"{name}-c{count}": [getattr(workloads, name)(number) for number in range(count)]
        for name in ("edit", "prose")
        for count in options.sequences
        if name in options.workloads
    }
    baselines: dict[str, Figures] = {}
    verdicts = []
    for speculation in options.speculation:
        engine = Engine(folder, _settings(options, speculation=speculation))
        print(f"Speculation {engine.description}")
        for row, jobs in rows.items():
            figures = engine.measure(jobs.copy, options.repeats)
            verdicts.append(_report(row, figures, baselines.get(row), TARGETS.get(row)))
            if speculation == OFF:
                baselines[row] = figures
        del engine
        gc.collect()  # the next engine measures the device's room
    return all(verdicts)


def compare_grammar(options: argparse.Namespace, folder: Path, draft_head: str) -> bool:
    """Random weights say nothing of acceptance, so this compares steps. Inside a string, drafts get masks."""
    config: dict[str, Any] = _WITH_DRAFT_LAYER | (_MINIATURE if options.device == "CPU" else {})
    write_chat_model(config, folder)
    builder = GrammarBuilder(Tokenizer(load_tokenizer(folder)))
    tools = {"write": ToolParameters(_TOOL, strict=True)}
    syntax = find_syntax("", "Hermes")
    assert syntax is not None
    builder.allow_tool_calls(syntax, tools, parallel=False)
    structured = builder.build("off")
    assert structured is not None
    compiler = GrammarCompiler(folder, folder / "tokenizer.json", config["vocab_size"], wake=lambda: None)
    speculation = {"method": "MTP", "depth": 3, "minDepth": 3, "draftHead": draft_head}
    engine = Engine(folder, _settings(options, speculation=speculation, loadFormat="Dummy"))
    print(f"With the {draft_head} head, {engine.description}; a step counts as one token")

    def measure(count: int, *, has_grammar: bool) -> Figures:
        def job(number: int) -> Job:
            constraint = compiler.compile(structured.grammar, ()) if has_grammar else None
            # The penalty keeps it from staying in the whitespace before the string.
            prompt = list(range(100, 356)) * (1 if options.device == "CPU" else 4)
            return Job(prompt, options.tokens, Sampling(presence_penalty=2), constraint)

        figures = engine.measure(lambda: [job(number) for number in range(count)], options.repeats)
        return Figures(figures.tokens_per_second / figures.tokens_per_step, 1)

    verdicts = []
    for count in (count for count in options.sequences if count <= 8):
        free = measure(count, has_grammar=False)
        _report(f"mtp-c{count}", free, None, None)
        verdicts.append(_report(f"grammar-c{count}", measure(count, has_grammar=True), free, GRAMMAR_TARGET))
    return all(verdicts)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ["edit", "prose", "grammar"]
    parser.add_argument("--workloads", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--model", default=MODEL, help="a folder, or a repository on the hub")
    parser.add_argument(
        "--speculation",
        nargs="+",
        type=json.loads,
        default=[OFF, None],
        metavar="JSON",
        help="each engine's engine.speculation, or null to leave it unset; the method None is the baseline",
    )
    parser.add_argument("--draft-heads", nargs="+", choices=["Shared", "FP8"], default=["Shared", "FP8"])
    parser.add_argument("--sequences", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--tokens", type=int, default=384, help="the most in one answer")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--disable", nargs="+", default=[], metavar="ROUTE")
    parser.add_argument("--device", choices=["GPU", "CPU"], default="GPU", help="a CPU's speeds mean nothing")
    options = parser.parse_args(arguments)
    if (least := min(options.tokens, options.repeats, *options.sequences)) < 1:
        parser.error(f"--tokens, --repeats and --sequences must be positive, and not {least}")

    verdicts = []
    if {"edit", "prose"} & set(options.workloads):
        verdicts.append(compare_lookup(options))
    for draft_head in options.draft_heads if "grammar" in options.workloads else ():
        with tempfile.TemporaryDirectory() as folder:
            verdicts.append(compare_grammar(options, Path(folder), draft_head))
        gc.collect()
    return 0 if all(verdicts) or options.device == "CPU" else 1


if __name__ == "__main__":
    sys.exit(main())
