# SPDX-License-Identifier: Apache-2.0
"""What is checked before any weight moves. The engine's budget is final, so only a sure misfit is refused."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from hostler_api.checkpoints.advice import host_shortfall, remedies, shortfall
from hostler_api.checkpoints.headers import Files, check_no_adapter, read_model, read_tensors
from hostler_api.checkpoints.tensors import check_tensors
from hostler_api.engine_config import EngineConfig
from hostler_api.errors import HostlerError
from hostler_api.fit import Hardware, ModelFacts, predict
from hostler_api.quantity import to_bytes
from hostler_api.reasons import Reason
from hostler_api.schema import Schema
from hostler_api.sizing import Sizing
from hostler_api.spec.resources import Resources


class Room(Schema):
    """What is known of the place where a model is to run."""

    has_gpu: bool
    gpu_memory: int | None = None
    host_memory: int | str | None = None

    @classmethod
    def of(cls, resources: Resources, gpu_memory: int | None) -> "Room":
        return cls(
            has_gpu=resources.has_gpu, gpu_memory=gpu_memory, host_memory=resources.limits.get("memory")
        )

    @property
    def hardware(self) -> Hardware | None:
        memory = self.gpu_memory if self.has_gpu else self.host_memory
        return Hardware(to_bytes(memory), self.has_gpu) if memory else None


def read_checked(files: Files, config: EngineConfig, shards: Iterable[str] | None = None) -> ModelFacts:
    """Raises `HostlerError` for an architecture, a format or a tensor that the engine would refuse."""
    model = read_model(files, config.engine.hf_overrides)
    tensors = {}
    if config.engine.load_format != "Dummy":
        check_no_adapter(files)
        tensors = read_tensors(files, shards)
    if tensors:
        check_tensors(model.speculating(config.engine.speculation), tensors)
    facts = ModelFacts.of(model, tensors)
    if tensors and model.mtp:
        with suppress(HostlerError):
            check_tensors(replace(model, drafts=True), tensors)
            facts = replace(facts, has_draft_weights=True)
    return facts


def check_fit(config: EngineConfig, facts: ModelFacts, room: Room) -> None:
    """Raises `HostlerError` for settings or a layout that the model rules out, and for too little memory."""
    facts = replace(facts, model=facts.model.speculating(config.engine.speculation))
    facts.check_layout(config.parallelism)
    Sizing(config, facts.model, room.has_gpu)
    if room.has_gpu and (cause := host_shortfall(config, facts, room.host_memory)):
        raise HostlerError(Reason.HOST_OUT_OF_MEMORY, cause)
    hardware = room.hardware
    if hardware is None or predict(config, facts, hardware, at_best=True).capacity:
        return
    options = "; ".join(remedies(config, facts, hardware))
    cause = shortfall(predict(config, facts, hardware), hardware, config.parallelism.ranks)
    raise HostlerError(Reason.INSUFFICIENT_MEMORY, f"{cause} Any one of these would fit: {options}.")
