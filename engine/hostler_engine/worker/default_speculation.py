# SPDX-License-Identifier: Apache-2.0
"""The ranks' choice for an unset `engine.speculation`, and their way back if a start fails under it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from hostler_api.checkpoints.admission import read_checked
from hostler_api.checkpoints.headers import Folder
from hostler_api.default_speculation import DEFAULT_SPECULATIONS, NO_DEFAULT, DefaultSpeculation
from hostler_api.engine_config import EngineConfig
from hostler_api.engine_settings import Speculation
from hostler_api.errors import HostlerError
from hostler_api.fit import Hardware, ModelFacts, default_speculation, sized_for
from hostler_api.models.registry import describe
from hostler_api.reasons import Reason
from hostler_api.sizing import Sizing
from hostler_engine.distributed.state import ParallelState
from hostler_engine.model_files import read_model_config
from hostler_engine.protocol.step import StepOutOfMemoryError
from hostler_engine.worker.memory import ran_out_of_memory


class DefaultSpeculationError(Exception):
    """The start has failed, perhaps because of drafts that nobody asked for. All ranks raise it."""

    def next_choice(self, failed: Speculation) -> DefaultSpeculation:
        lookup = Speculation(method="NGram", depth=failed.depth) if failed.method == "MTP" else None
        return DefaultSpeculation(lookup, f"a start with {failed.method} failed ({str(self).rstrip('.')})")


def choose_default(
    config: EngineConfig, model_dir: Path, hardware: Hardware, parallel_state: ParallelState
) -> DefaultSpeculation:
    """Each rank chooses for its own GPU, and all take the most frugal of those choices."""
    facts = ModelFacts(describe(read_model_config(model_dir, config)), packed={})
    own = NO_DEFAULT
    with suppress(HostlerError):  # the start will meet it again, and can say more of it
        if facts.model.mtp:
            facts = read_checked(Folder(model_dir), config)
        sizing = sized_for(Sizing(config, facts.model, on_gpu=True), replace(hardware, taken=0))
        own = default_speculation(sizing, facts, hardware)
    choices = [*DEFAULT_SPECULATIONS, None]
    per_rank = parallel_state.all_gather_object([choices.index(own.speculation), own.passed_over])
    index, passed_over = max(per_rank)
    return DefaultSpeculation(choices[index], passed_over)


@contextmanager
def blaming_default(speculation: Speculation | None, parallel_state: ParallelState) -> Iterator[None]:
    """Raises `DefaultSpeculationError` if the block fails on any rank, in a way that those drafts can cause.

    No rank may be left waiting in a collective of the block's.
    """
    if speculation is None:
        yield
        return
    own_fault = None
    try:
        yield
    except HostlerError as error:
        if speculation.method != "MTP" and error.reason != Reason.INSUFFICIENT_MEMORY:
            raise
        own_fault = error.message
    except (RuntimeError, MemoryError, StepOutOfMemoryError) as error:
        if not ran_out_of_memory(error):
            raise
        own_fault = "the device ran out of memory"
    if fault := next(filter(None, parallel_state.all_gather_object(own_fault)), None):
        raise DefaultSpeculationError(fault)
