# SPDX-License-Identifier: Apache-2.0
"""The page that says what each card gets, as the routes' contracts answer."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from hostler_api.cards import CARDS, Card
from hostler_kernels.formats.activation_scheme import PER_GROUP
from hostler_kernels.formats.base import Format, Plain
from hostler_kernels.formats.exl3 import EXL3, MixedEXL3
from hostler_kernels.formats.groups import Groups
from hostler_kernels.formats.integer import Int4
from hostler_kernels.formats.kv import FP8Entries
from hostler_kernels.formats.mla import MLAEntry
from hostler_kernels.formats.scaled import FP8, NVFP4
from hostler_kernels.ops.attention.block_sparse.op import BLOCK_SPARSE_ATTENTION
from hostler_kernels.ops.attention.block_sparse.reference import BlockSparseProblem
from hostler_kernels.ops.attention.gqa.op import DECODE_ATTENTION, PREFILL_ATTENTION
from hostler_kernels.ops.attention.gqa.reference import AttentionProblem
from hostler_kernels.ops.attention.indexer.op import INDEX_SCORES
from hostler_kernels.ops.attention.indexer.reference import ScoringProblem
from hostler_kernels.ops.attention.mla.op import DENSE_MLA, SPARSE_MLA
from hostler_kernels.ops.attention.mla.reference import DenseMLAProblem, MLAProblem
from hostler_kernels.ops.gated_delta.op import GATED_DELTA_RULE
from hostler_kernels.ops.gated_delta.reference import GatedDeltaProblem
from hostler_kernels.ops.hyper_connections.op import HC_PRE
from hostler_kernels.ops.hyper_connections.reference import HCPreProblem
from hostler_kernels.ops.linear.op import LINEAR
from hostler_kernels.ops.linear.reference import LinearProblem
from hostler_kernels.ops.moe.exl3.op import EXL3_EXPERTS
from hostler_kernels.ops.moe.exl3.reference import EXL3ExpertsProblem
from hostler_kernels.ops.moe.experts.op import EXPERTS
from hostler_kernels.ops.moe.experts.reference import ExpertsProblem
from hostler_kernels.runtime.arena import Arena
from hostler_kernels.runtime.device import Device
from hostler_kernels.runtime.kernel import REFERENCE, Kernel
from hostler_kernels.runtime.routes import Operator, Problem

_MAX_ROWS = 8192
_PAGE = """\
# What each card gets

`hack/generate` writes this page from the routes' contracts, for one usual shape of each operation. The
[kernels page](../internals/kernels.md#routes) describes the routes, and [limits](limits.md#gpus) says which
cards have run them.

## Cards

`hostler plan --card` and [`HOSTLER_POSE`](../internals/kernels.md#posing-as-another-card) take these.

{cards}

## Routes

A number is the most rows that a route serves before the next takes over. From sm_80 on, a card gets the same
routes in float16 as in bfloat16. Older cards have only float16.

{routes}
"""


def _operations(device: Device) -> Iterator[tuple[str, Operator[Any, ..., Any], Problem]]:
    dtype = torch.bfloat16 if device.capability >= 80 else torch.float16
    on = (device, dtype)
    formats: dict[str, Format] = {
        "16 bits": Plain(dtype),
        "FP8": FP8(),
        "NVFP4": NVFP4(),
        "INT4": Int4(Groups(size=128)),
    }
    for name, format in (formats | {"EXL3": EXL3("mcg", 6)}).items():
        yield f"Linear, {name}", LINEAR, LinearProblem(*on, 4096, 4096, False, dtype, format)
    in_fp8 = LinearProblem(*on, 4096, 4096, False, dtype, FP8(), activations=PER_GROUP)
    yield "Linear, FP8 with FP8 activations", LINEAR, in_fp8
    for name, format in formats.items():
        yield f"Experts, {name}", EXPERTS, ExpertsProblem(*on, 128, 8, 2048, 768, format)
    mixed = MixedEXL3.of("mcg", [6] * 256, None)
    exl3 = EXL3ExpertsProblem(*on, 256, 8, 6144, 512, (mixed, mixed, mixed), 32, 1024, Arena())
    yield "Experts, EXL3", EXL3_EXPERTS, exl3
    gqa = AttentionProblem(*on, 32, 8, 128, 64, 0.1, None, 64)
    yield "GQA prefill, heads of 64 or 128", PREFILL_ATTENTION, gqa
    yield "GQA prefill, heads of 256", PREFILL_ATTENTION, AttentionProblem(*on, 8, 2, 256, 64, 0.1, None, 64)
    yield "GQA decode", DECODE_ATTENTION, gqa
    yield "GQA decode, FP8 cache", DECODE_ATTENTION, replace(gqa, format=FP8Entries())
    yield "Block-sparse GQA", BLOCK_SPARSE_ATTENTION, BlockSparseProblem(*on, 24, 2, 256, 64, 4, 512, None)
    yield "Dense MLA", DENSE_MLA, DenseMLAProblem(*on, MLAEntry(512, 64), 64, 128, 0.1, False)
    for heads in (64, 16):
        sparse = MLAProblem(*on, MLAEntry(512, 64, "nvfp4"), 64, heads, 2048, 0.1)
        yield f"Sparse MLA, NVFP4 cache, {heads} heads", SPARSE_MLA, sparse
    yield (
        "Sparse MLA with a window",
        SPARSE_MLA,
        MLAProblem(*on, MLAEntry(448, 64), 32, 64, 512, 0.1, 128, 131),
    )
    yield "Indexer scores", INDEX_SCORES, ScoringProblem(*on, 32, 128, 64, FP8Entries())
    yield "Gated delta rule", GATED_DELTA_RULE, GatedDeltaProblem(*on, 16, 48, 128, 128, 0)
    yield "Hyper-connections", HC_PRE, HCPreProblem(*on, 4, 4096, 1e-6, 1e-6, 20)


def _column(card: Card) -> dict[str, str]:
    device = Device(torch.device("meta"), card.product, card.capability, card.num_sms, card.shared_memory)
    column = {}
    for label, operator, problem in _operations(device):
        column[label] = ", ".join(
            ("the reference" if served.route == REFERENCE else f"`{served.route}`")
            + (f" to {served.max_rows}" if served.max_rows < _MAX_ROWS else "")
            for served in Kernel(operator, problem, _MAX_ROWS, disabled=()).route_ranges()
        )
    return column


def _table(rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def card_reference() -> str:
    cards = [["Architecture", "Card", "SMs", "Shared memory", "Memory"]] + [
        [
            f"`{name}`",
            card.product,
            str(card.num_sms),
            f"{card.shared_memory >> 10} KiB",
            f"{card.memory >> 20} MiB",
        ]
        for name, card in CARDS.items()
    ]
    alike = defaultdict(list)
    for name, card in CARDS.items():
        alike[tuple(_column(card).items())].append(name)
    routes = [["Operation", *map(", ".join, alike.values())]]
    routes += [[cells[0][0], *(text for _, text in cells)] for cells in zip(*alike, strict=True)]
    return _PAGE.format(cards=_table(cards), routes=_table(routes))
