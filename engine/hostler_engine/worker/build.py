# SPDX-License-Identifier: Apache-2.0
"""From the settings to a model runner whose weights are not loaded yet."""

import logging
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from hostler_api.cache_gather import GATHER_ROUTE, CacheGather
from hostler_api.errors import HostlerError
from hostler_api.logit_candidates import CANDIDATES_ROUTE
from hostler_api.models.online import ONLINE_NAMES, ONLINE_QPN8, OnlineQuantization
from hostler_api.reasons import Reason
from hostler_api.sizing import Sizing
from hostler_engine.cache.files import cache_folder
from hostler_engine.distributed.pipeline import STATIC_ROUTE
from hostler_engine.distributed.state import SINGLE_RANK, ParallelState
from hostler_engine.hardware import choose_dtype
from hostler_engine.layers.build_context import BuildContext
from hostler_engine.weights.encoder import Encoder
from hostler_engine.weights.encoding_cache import EncodingCache
from hostler_engine.weights.parameters import Parameters
from hostler_engine.weights.shards import QuantizedShards, Shards, Source
from hostler_engine.worker.model_runner import ModelRunner, NonFinalStageRunner
from hostler_engine.worker.pdl_screen import PDL_ROUTE
from hostler_engine.worker.spec_decode import SpeculativeModelRunner
from hostler_kernels.library import LOSSY_ROUTE_NAMES, ROUTE_NAMES, Library
from hostler_kernels.ops.collectives.op import PUSH_ROUTES
from hostler_kernels.runtime.compilation import cache_namespace, keep_compiled_in
from hostler_kernels.runtime.device import Device

log = logging.getLogger(__name__)


def make_build_context(
    sizing: Sizing, source: Source, device: Device, parallel_state: ParallelState = SINGLE_RANK
) -> BuildContext:
    settings = sizing.config.engine
    kernels = settings.kernels
    _check_names(
        "disable",
        kernels.disable,
        "route",
        (*ROUTE_NAMES, *ONLINE_NAMES, STATIC_ROUTE, PDL_ROUTE, GATHER_ROUTE, CANDIDATES_ROUTE, *PUSH_ROUTES),
    )
    _check_names("enable", kernels.enable, "lossy route", (*LOSSY_ROUTE_NAMES, *ONLINE_NAMES))
    dtype = choose_dtype(settings.dtype, sizing.model, device)

    tp_group = parallel_state.tp_group
    online = OnlineQuantization.of(kernels)
    shards = Shards(source, tp_group)
    if online.names:
        encoder = Encoder(device, EncodingCache(cache_folder() / "quantized"), tp_group)
        shards = QuantizedShards(source, tp_group, online, encoder)
    implied_routes = ["linear.qpn8"] if ONLINE_QPN8 in online.names else []
    return BuildContext(
        device=device,
        dtype=dtype,
        library=Library(kernels.disable, [*kernels.enable, *implied_routes]),
        parameters=Parameters(shards, device, dtype),
        tp_group=tp_group,
        dcp_group=parallel_state.dcp_group,
        cache_gather=CacheGather.of(sizing, dtype.itemsize, parallel_state.dcp_bandwidth),
        exchanges_candidates=CANDIDATES_ROUTE not in kernels.disable,
        stages=len(sizing.stages),
        block_size=sizing.page_size,
        max_length=sizing.length,
        max_tokens=sizing.tokens,
        max_chunks=sizing.chunks + sizing.spare_chunks,
        spare_chunks=sizing.spare_chunks,
        decode_window=sizing.decode_window,
        arena_rows=sizing.arena_rows,
        expanded_bytes=sizing.expanded_bytes,
        draft_depth=sizing.draft_depth,
        max_drafts=sizing.draft_depths.max_rows - sizing.chunks,
        state_regions={region.name: region for region in sizing.state_regions},
        kv_dtype=sizing.config.kv_cache.dtype,
    )


def build_model_runner(ctx: BuildContext, sizing: Sizing, parallel_state: ParallelState) -> ModelRunner:
    if not sizing.stage.is_last:
        return NonFinalStageRunner(ctx, sizing, parallel_state)
    if ctx.draft_depth:
        return SpeculativeModelRunner(ctx, sizing, parallel_state)
    return ModelRunner(ctx, sizing, parallel_state)


def open_compile_cache(device: Device) -> Path:
    """Makes compiled kernels outlive the process, and returns the folder that holds them."""
    folder = cache_folder() / "kernels" / cache_namespace(device)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.warning("Each start will compile anew: %s. Point HOSTLER_CACHE_DIR at a writable folder.", error)
        folder = Path(tempfile.mkdtemp(prefix="hostler-kernels-"))
    keep_compiled_in(folder)
    return folder


def _check_names(field: str, names: Sequence[str], kind: str, known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        message = f"engine.kernels.{field} names {unknown[0]!r}, which is no {kind}. Use: {', '.join(known)}."
        raise HostlerError(Reason.INVALID_CONFIG, message)
