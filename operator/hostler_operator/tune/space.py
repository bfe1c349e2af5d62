# SPDX-License-Identifier: Apache-2.0
"""The settings that can be tuned, the moves from one candidate to the next, and which of them cannot fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from hostler_api.cache_gather import GATHER_ROUTE
from hostler_api.checkpoints.advice import Changes, changed, host_bytes
from hostler_api.draft_depths import MAX_DEPTH, DraftDepths
from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.fit import Hardware, ModelFacts, predict
from hostler_api.parallelism import Parallelism
from hostler_api.sizing import default_max_batch_tokens, default_max_sequences, gib
from hostler_operator.tune.goal import Goal, Objective
from hostler_operator.tune.trials import EngineFacts, key_of

CHUNK = "engine.maxBatchTokens"
SEQUENCES = "engine.maxSequences"
PACING = "engine.pacePrefill"
ARENA = "engine.kernels.prefillArenaRows"
SPECULATION = "engine.speculation"
DECODE_WINDOW = "engine.kernels.decodeWindow"
ENABLED = "engine.kernels.enable"
DISABLED = "engine.kernels.disable"
CACHE_TYPE = "kvCache.dtype"
TENSOR = "parallelism.tensor"
PIPELINE = "parallelism.pipeline"
DECODE_CONTEXT = "parallelism.decodeContext"

_CACHE_TYPES_BY_LOSS = ("auto", "fp8", "nvfp4")
_FULL_SEQUENCES = {True: 256, False: 16}  # By whether it is a GPU: about where more stop paying.
_DEPTHS = (1, 3, 7, 15, MAX_DEPTH)
_USUAL_DRAFTS = {"MTP": {"method": "MTP", "depth": 3}, "NGram": {"method": "NGram", "depth": 7}}
_NO_DRAFTS = {"method": "None"}
_PLAN_SLACK = 0.02  # The plan estimates the workspace, so a near miss is worth a start.


class Move(NamedTuple):
    """New values for one setting."""

    values: Changes
    is_far: bool = False
    """Whether it is unlikely to gain, and so waits until the others have been tried."""


class Space:
    """All the candidates around one manifest. A candidate is its changes to that manifest."""

    def __init__(self, config: EngineConfig, facts: ModelFacts, engine: EngineFacts, goal: Goal) -> None:
        """`engine` is what the manifest started as, which settles its defaults and the device's size."""
        self._config = config
        self._facts = facts
        self._engine = engine
        self._goal = goal
        self._on_gpu = engine.device != "cpu"
        self._min_context = goal.min_context or engine.capacity.max_model_len
        self._workload = goal.workload_for(engine.capacity)
        kernels = config.engine.kernels
        # On a GPU an unset `speculation`, which is None here, leaves the choice to the engine.
        self._no_drafts = _NO_DRAFTS if self._on_gpu else None
        drafts: dict[str, Any] | None = None if engine.capacity.drafts_by_default else self._no_drafts
        if speculation := config.engine.asked_speculation:
            drafts = speculation.model_dump(exclude_unset=True) | {"depth": speculation.depth}
        self._start: Changes = {
            SEQUENCES: engine.capacity.max_sequences,
            CHUNK: config.engine.max_batch_tokens or default_max_batch_tokens(self._on_gpu),
            PACING: config.engine.pace_prefill,
            ARENA: kernels.prefill_arena_rows,
            SPECULATION: drafts,
            DECODE_WINDOW: kernels.decode_window,
            TENSOR: config.parallelism.tensor,
            PIPELINE: config.parallelism.pipeline,
            DECODE_CONTEXT: config.parallelism.decode_context,
            DISABLED: kernels.disable,
            ENABLED: kernels.enable,
            CACHE_TYPE: config.kv_cache.dtype,
        }
        self._obstacles: dict[str, str | None] = {}
        self._hardware = self._calibrated_hardware()

    def first_guess(self) -> Changes:
        """Returns what usually suits the workload, so that one trial mends several poor settings at once."""
        return self.after({}, Move(self._guesses()))

    def after(self, changes: Changes, move: Move) -> Changes:
        """Returns the candidate that a move leads to."""
        values = self._start | changes | move.values
        if self._start[DECODE_WINDOW] == _decode_rows(self._start):  # It was written to follow those two.
            values[DECODE_WINDOW] = _decode_rows(values)
        after = {path: value for path, value in values.items() if value != self._start[path]}
        # Drafts lower the default of the sequences, which would turn one change into two.
        is_lowered = (
            self._config.engine.max_sequences is None
            and _asked_drafts(values)
            and not _asked_drafts(self._start)
        )
        if is_lowered and min(values[SEQUENCES], self._wanted_sequences) > default_max_sequences(
            self._on_gpu
        ):
            return {SEQUENCES: values[SEQUENCES]} | after
        return after

    def moves(self, changes: Changes) -> list[Move]:
        """Returns the moves from a candidate. The settings that usually matter most come first."""
        now = self._start | changes
        return [
            *self._lossy_moves(now),
            *self._sequence_moves(now),
            *self._speculation_moves(now),
            *self._layout_moves(),
            *self._chunk_moves(now),
            *self._arena_moves(now),
            *self._collective_moves(now),
        ]

    def losses(self, changes: Changes) -> set[str]:
        """Returns the lossy routes and cache type that a candidate adds."""
        now = self._start | changes
        rank = _CACHE_TYPES_BY_LOSS.index
        cache = {now[CACHE_TYPE]} if rank(now[CACHE_TYPE]) > rank(self._start[CACHE_TYPE]) else set()
        return cache | set(now[ENABLED]) - set(self._start[ENABLED])

    def sequences(self, changes: Changes) -> int:
        return int((self._start | changes)[SEQUENCES])

    def is_valid(self, changes: Changes) -> bool:
        """Whether every field is within its range."""
        try:
            changed(self._config, changes)
        except ValidationError:
            return False
        return True

    def obstacle(self, changes: Changes) -> str | None:
        """Returns why `hostler plan` rules a candidate out, if it does."""
        if (key := key_of(changes)) not in self._obstacles:
            self._obstacles[key] = self._plan(changed(self._config, changes))
        return self._obstacles[key]

    def _plan(self, config: EngineConfig) -> str | None:
        try:
            fit = predict(config, self._facts, self._hardware)
        except HostlerError as error:
            return error.message
        if fit.capacity is None:
            return f"It would need {gib(fit.needed - fit.budget.total)} more than a device has."
        if (longest := fit.capacity.max_model_len) < min(
            self._min_context, self._engine.capacity.max_model_len
        ):
            return f"Its longest sequence would be {longest:,} tokens, under {self._min_context:,}."
        return None

    def _calibrated_hardware(self) -> Hardware:
        """Returns a device on which the plan leaves the manifest as much cache as its engine really had."""
        measured = self._engine.budget
        hardware = Hardware(measured.total, self._on_gpu)
        as_started = changed(self._config, {SEQUENCES: self._start[SEQUENCES]})
        if self._on_gpu:  # With the whole card's memory, the plan settles the defaults as the engine did.
            hardware = replace(
                hardware, memory=int(measured.total / self._config.engine.gpu_memory_utilization)
            )
        planned = predict(as_started, self._facts, hardware).budget
        total = measured.total * (1 + _PLAN_SLACK) + planned.outside_cache - measured.outside_cache
        if self._on_gpu:
            return replace(hardware, memory=int(total / self._config.engine.gpu_memory_utilization))
        shared = host_bytes(self._config, self._facts)
        return replace(hardware, memory=int(total * self._config.parallelism.ranks) + shared)

    def _guesses(self) -> Changes:
        guesses = {SEQUENCES: max(self._start[SEQUENCES], self._wanted_sequences)}
        guesses[CHUNK] = self._start[CHUNK]
        if self._goal.max_token_gap is None:  # Otherwise a small chunk may be there on purpose.
            guesses[CHUNK] = max(self._start[CHUNK], default_max_batch_tokens(self._on_gpu))
        if self._engine.has_arena:
            guesses[ARENA] = max(self._start[ARENA], guesses[CHUNK])
        has_drafts = _asked_drafts(self._start) or self._engine.capacity.draft_layer
        if self._goal.objective == Objective.SPEED and "MTP" in self._draft_methods and not has_drafts:
            guesses[SPECULATION] = _USUAL_DRAFTS["MTP"]
        return guesses

    @property
    def _wanted_sequences(self) -> int:
        if self._goal.objective == Objective.SPEED:
            return self._workload.clients
        return min(self._most_clients, _FULL_SEQUENCES[self._on_gpu])

    @property
    def _most_clients(self) -> int:
        """How many clients the workload can have. Further sequences would only take memory."""
        roomy = self._engine.capacity.model_copy(update={"max_sequences": 2**24})
        return self._goal.clients(self._workload, roomy)

    @property
    def _draft_methods(self) -> list[str]:
        if self._config.engine.load_format == "Dummy":  # What random weights accept says nothing.
            return []
        return ["MTP", "NGram"] if self._facts.model.mtp else ["NGram"]

    def _lossy_moves(self, now: Changes) -> Iterator[Move]:
        for cache_type in self._goal.cache_types:
            yield Move({CACHE_TYPE: cache_type})
        for route in self._goal.lossy_routes:
            if route not in now[ENABLED]:
                yield Move({ENABLED: [*now[ENABLED], route]})
        yield Move({CACHE_TYPE: "auto"}, is_far=True)

    def _sequence_moves(self, now: Changes) -> Iterator[Move]:
        sequences = now[SEQUENCES]
        wanted = self._wanted_sequences
        if sequences < wanted:
            yield Move({SEQUENCES: wanted})
        if sequences < self._most_clients:
            yield Move({SEQUENCES: min(2 * sequences, self._most_clients)})
        if self._goal.objective == Objective.THROUGHPUT:
            yield Move({SEQUENCES: min(sequences, self._most_clients) // 2})
            yield Move({SEQUENCES: sequences * 3 // 4}, is_far=True)
            if now[CACHE_TYPE] != self._start[CACHE_TYPE]:  # A smaller type holds more sequences.
                yield Move({SEQUENCES: min(2 * sequences, self._goal.max_clients or 2 * sequences)})
        elif sequences > wanted:
            yield Move({SEQUENCES: wanted}, is_far=True)

    def _speculation_moves(self, now: Changes) -> Iterator[Move]:
        """A depth is only a bound, below which each step picks its own, so the values are far apart."""
        drafts = _asked_drafts(now)
        is_default = self._on_gpu and now[SPECULATION] is None
        if is_default and self._draft_methods:
            yield Move({SPECULATION: self._no_drafts})
        for method in self._draft_methods:
            if drafts is None or drafts["method"] != method:
                is_second_choice = method != self._draft_methods[0]
                is_running = is_default and (method == "MTP") == self._engine.capacity.draft_layer
                yield Move({SPECULATION: _USUAL_DRAFTS[method]}, is_far=is_second_choice or is_running)
        if drafts is None or not self._draft_methods:
            return
        if drafts.get("minDepth"):
            yield Move({SPECULATION: drafts | {"minDepth": 0}})
        if drafts["method"] == "MTP" and self._on_gpu:  # Drafts are verified, so their head loses nothing.
            yield Move(
                {SPECULATION: drafts | {"draftHead": "Shared" if drafts.get("draftHead") == "FP8" else "FP8"}}
            )
        deeper = [depth for depth in _DEPTHS if depth > drafts["depth"]]
        shallower = [depth for depth in reversed(_DEPTHS) if depth < drafts["depth"]]
        for depth in (*deeper[:1], *shallower[:1]):
            yield Move({SPECULATION: drafts | {"depth": depth}})
        for depth in (*deeper[1:2], *shallower[1:2]):
            yield Move({SPECULATION: drafts | {"depth": depth}}, is_far=True)
        yield Move({SPECULATION: self._no_drafts})

    def _layout_moves(self) -> Iterator[Move]:
        """Yields each layout that the model allows on the same number of devices."""
        ranks = self._config.parallelism.ranks
        for tensor in _divisors(ranks):
            for context in _divisors(tensor):
                values = {TENSOR: tensor, PIPELINE: ranks // tensor, DECODE_CONTEXT: context}
                with suppress(HostlerError, ValidationError):
                    layout = Parallelism(tensor=tensor, pipeline=ranks // tensor, decode_context=context)
                    self._facts.check_layout(layout)
                    yield Move(values, is_far=1 < context < tensor)

    def _chunk_moves(self, now: Changes) -> Iterator[Move]:
        chunk = now[CHUNK]
        clients = min(now[SEQUENCES], self._most_clients)
        fullest_step = clients * max(shape.fresh for shape in self._workload.shapes)
        usual = default_max_batch_tokens(self._on_gpu)
        if chunk < fullest_step:
            if 2 * chunk < usual and self._goal.max_token_gap is None:
                yield Move({CHUNK: usual})
            yield Move({CHUNK: 2 * chunk})
            yield Move({CHUNK: 4 * chunk}, is_far=True)
        if self._on_gpu and clients > 1:
            yield Move({PACING: not now[PACING]})
        filled = chunk
        while filled // 2 >= fullest_step:  # A chunk that no step fills would measure as this one does.
            filled //= 2
        yield Move({CHUNK: filled // 4})
        yield Move({CHUNK: filled // 2})
        yield Move({CHUNK: filled // 8}, is_far=True)

    def _arena_moves(self, now: Changes) -> Iterator[Move]:
        if self._engine.has_arena:
            rows = min(now[ARENA], now[CHUNK])
            if rows < now[CHUNK]:
                yield Move({ARENA: now[CHUNK]})
                yield Move({ARENA: min(2 * rows, now[CHUNK])})
            yield Move({ARENA: rows // 2}, is_far=True)

    def _collective_moves(self, now: Changes) -> Iterator[Move]:
        """A route that the user has disabled stays so. The engine times the others, but on no model."""
        if now[DECODE_CONTEXT] > 1 and GATHER_ROUTE not in self._start[DISABLED]:
            yield Move({DISABLED: _toggled(now[DISABLED], GATHER_ROUTE)})
        for route in self._engine.collectives:
            yield Move({DISABLED: _toggled(now[DISABLED], route)}, is_far=True)


def _asked_drafts(values: Changes) -> dict[str, Any] | None:
    return None if values[SPECULATION] == _NO_DRAFTS else values[SPECULATION]


def _decode_rows(values: Changes) -> int:
    """Returns the rows of the largest decode step."""
    drafts = values[SPECULATION] or {}
    least = drafts.get("minDepth", 0)
    return DraftDepths(least, drafts.get("depth", 0), has_layer=False, max_chunks=values[SEQUENCES]).max_rows


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(number, 0, -1) if number % divisor == 0]


def _toggled(names: list[str], name: str) -> list[str]:
    return [other for other in names if other != name] if name in names else [*names, name]
