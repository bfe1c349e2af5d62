# SPDX-License-Identifier: Apache-2.0
"""Builds a rank's phases for its pipeline stage, and joins them to the stages beside it."""

import torch

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_api.reports import RouteReport
from hostler_api.sizing import Sizing
from hostler_engine.models.workshop import Workshop
from hostler_engine.parallel.seat import Seat
from hostler_engine.parallel.stage_transfer import Contract, Crossing, Inlet, Outlet
from hostler_engine.runner.phases import Phases
from hostler_engine.runner.relay import RelayPhases
from hostler_engine.runner.speculation import SpeculativePhases


def build_phases(shop: Workshop, sizing: Sizing, seat: Seat) -> Phases:
    last = SpeculativePhases if shop.draft_depth else Phases
    phases = (last if sizing.stage.is_last else RelayPhases)(shop, sizing)
    if seat.wire is None:
        return phases

    def entering(layer: int) -> list[Crossing]:
        chosen = sizing.model.choice_entering(layer)
        stream = [Crossing(shape, shop.dtype) for shape in phases.model.stream_shapes]
        return [*stream, Crossing((chosen,), torch.int32)] if chosen else stream

    contract, layers = _contract(shop, sizing), sizing.stage.layers
    taken, given = entering(layers.start), entering(layers.stop)
    check_schemas(seat.poll([repr(taken), repr(given)]), seat.tensor.ranks)
    if not sizing.stage.is_first:
        phases.inlet = Inlet(seat.wire, contract, taken, shop.device.place)
    if isinstance(phases, RelayPhases):
        phases.outlet = Outlet(seat.wire, contract, given)
    return phases


def check_schemas(everyones: list[list[str]], stride: int) -> None:
    for rank, ((_, given), (taken, _)) in enumerate(zip(everyones, everyones[stride:], strict=False)):
        if given != taken:
            raise HostlerError(
                Reason.RANKS_DISAGREE,
                f"Rank {rank} would send the schema {given}, but rank {rank + stride} expects {taken}. "
                "Give every node the same image, config and model files.",
            )


def check_arithmetic(shop: Workshop, seat: Seat) -> None:
    """Tensor ranks each route a token for themselves, so at a near tie they must round alike."""
    fallbacks = {name for kernel in shop.library.kernels for name in kernel.fallbacks}
    everyones = seat.poll([shop.device.name, sorted(fallbacks)])
    for rank, (device, lost) in enumerate(everyones):
        first = rank - rank % seat.tensor.ranks
        first_device, first_lost = everyones[first]
        if device != first_device:
            cause = f"run on {first_device} and {device}. Give a stage's ranks one kind of device"
        elif uneven := sorted(set(lost) ^ set(first_lost)):
            cause = f"differ in whether {uneven[0]} passed the screen. Add it to engine.kernels.disable"
        else:
            continue
        raise HostlerError(Reason.RANKS_DISAGREE, f"Ranks {first} and {rank} {cause}.")


def transfer_routes(shop: Workshop, sizing: Sizing) -> list[RouteReport]:
    return _contract(shop, sizing).routes() if shop.stages > 1 else []


def _contract(shop: Workshop, sizing: Sizing) -> Contract:
    return Contract(shop.max_decoding, sizing.config.engine.kernels.disable)
