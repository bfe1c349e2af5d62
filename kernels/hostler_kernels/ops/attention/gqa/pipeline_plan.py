# SPDX-License-Identifier: Apache-2.0
"""The tiles and programs of the kernels that are built on `gqa_wgmma.cuh`."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from hostler_kernels.formats.kv import KVFormat
from hostler_kernels.runtime.batch import COUNT, FIRST, PLAN_WIDTH, REQUEST
from hostler_kernels.runtime.cuda.program import FORMAT_TYPES, Constant, Program, float_bits
from hostler_kernels.runtime.device import Device

HEAD_DIMS = (64, 128, 256, 512)
PLAN_COLUMNS = {"PLAN_WIDTH": PLAN_WIDTH, "REQUEST": REQUEST, "FIRST": FIRST, "COUNT": COUNT}


class PipelineTile(NamedTuple):
    rows: int  # tokens times the heads that share a KV head
    keys: int  # in a stage
    stages: int
    query_buffers: int = 1  # With two, a job's queries load while the job before it runs.
    producer_registers: int = 56  # The consumers get the rest.
    wgmma: bool = True


_WGMMA_TILES = {
    64: PipelineTile(rows=128, keys=128, stages=8, query_buffers=2),
    128: PipelineTile(rows=128, keys=128, stages=5, query_buffers=2),
    256: PipelineTile(rows=128, keys=64, stages=5),
    512: PipelineTile(rows=64, keys=32, stages=5),
}
_MMA_TILES = {
    64: PipelineTile(rows=128, keys=64, stages=8, wgmma=False),
    128: PipelineTile(rows=128, keys=64, stages=6, wgmma=False),
    256: PipelineTile(rows=64, keys=32, stages=6, wgmma=False),
}
_DEQUANTIZING_REGISTERS = {64: 104, 128: 120, 256: 88, 512: 104}  # with which neither side spills


def base_tile(head_dim: int, format: KVFormat | None, *, wgmma: bool) -> PipelineTile:
    tile = (_WGMMA_TILES if wgmma else _MMA_TILES)[head_dim]
    return tile._replace(producer_registers=_DEQUANTIZING_REGISTERS[head_dim]) if format else tile


def persistent_grid(device: Device, jobs: int) -> tuple[int]:
    return (min(jobs, device.real.num_sms),)


def pipeline_program(
    source: str,
    tile: PipelineTile,
    *,
    dtype: torch.dtype,
    format: KVFormat | None,
    kv_heads: int,
    group: int,
    head_dim: int,
    block_size: int,
    scale: float,
    **constants: Constant,
) -> Program:
    head_bytes = head_dim * dtype.itemsize
    program = Program.pipelined(
        source,
        stages=tile.stages,
        stage_bytes=tile.keys * head_bytes,
        other_bytes=tile.query_buffers * tile.rows * head_bytes if tile.wgmma else 0,
        wgmma=tile.wgmma,
        Value=dtype,
        Format=FORMAT_TYPES[format.name if format else "plain"],
        DIM=head_dim,
        KV_HEADS=kv_heads,
        GROUP=group,
        PAGE_SIZE=block_size,
        SCALE_BITS=float_bits(scale / math.log(2)),
        TOKENS=tile.rows // group,
        KEYS=tile.keys,
        QUERY_BUFFERS=tile.query_buffers,
        PRODUCER_REGISTERS=tile.producer_registers,
        **PLAN_COLUMNS,
        **constants,
    )
    consumers = tile.rows // 64 * max(1, head_dim // 256)  # warpgroups
    return replace(program, threads=128 * (1 + consumers))
