# SPDX-License-Identifier: Apache-2.0
"""Problems for every operator: small and ragged for the interpreter, and at real models' sizes for a GPU."""

import torch

from hostler_kernels.activation import ACTIVATION, ActivationProblem
from hostler_kernels.attention import DECODE_ATTENTION, PREFILL_ATTENTION
from hostler_kernels.attention.problem import AttentionProblem
from hostler_kernels.experts import EXPERTS, ExpertsProblem
from hostler_kernels.formats import FP8, MXFP4, NVFP4, Plain
from hostler_kernels.linear import LINEAR, LinearProblem
from hostler_kernels.norm import ADD_NORM, NormProblem
from hostler_kernels.rotary import ROTARY, RotaryProblem
from hostler_kernels.routing import ROUTING, RoutingProblem
from hostler_kernels.sampling import SAMPLING
from hostler_kernels.step import COMMIT, GATHER
from hostler_kernels.step.problem import StepProblem
from tests.support.driving import INTERPRETED_H100

# Operator, the problem's class and sizes, and row counts.
SMALL = [
    (GATHER, StepProblem, (16, 100), (1, 7)),
    (COMMIT, StepProblem, (16, 100), (1, 9)),
    (SAMPLING, StepProblem, (16, 4201), (1, 15)),
    (ADD_NORM, NormProblem, (576, 1e-5), (1, 5)),
    (LINEAR, LinearProblem, (50, 48, True, None, None), (3,)),
    (LINEAR, LinearProblem, (150, 576, True, None, FP8()), (1, 19)),
    (LINEAR, LinearProblem, (70, 512, False, None, NVFP4()), (3,)),
    (LINEAR, LinearProblem, (70, 96, False, None, MXFP4()), (3,)),
    (ACTIVATION, ActivationProblem, (1100,), (1, 3)),
    (ROTARY, RotaryProblem, (9, 3, 64, 16, None), (1, 19)),
    (ROTARY, RotaryProblem, (14, 2, 80, 32, 1e-6), (7,)),
    (PREFILL_ATTENTION, AttentionProblem, (6, 2, 32, 16, 0.2, None, 4), (2, 151)),
    (PREFILL_ATTENTION, AttentionProblem, (7, 1, 48, 128, 0.1, 70, 4), (97,)),
    (PREFILL_ATTENTION, AttentionProblem, (1, 1, 16, 64, 0.3, None, 3), (300,)),
    (DECODE_ATTENTION, AttentionProblem, (6, 2, 32, 16, 0.2, None, 8), (1, 5)),
    (DECODE_ATTENTION, AttentionProblem, (7, 1, 48, 128, 0.1, 70, 8), (3,)),
    (ROUTING, RoutingProblem, (6, 3, False), (1, 9)),
    (ROUTING, RoutingProblem, (32, 8, True), (6,)),
    (EXPERTS, ExpertsProblem, (6, 3, 96, 48, None), (1, 3, 13, 70, 300)),
    (EXPERTS, ExpertsProblem, (3, 2, 256, 128, FP8()), (3,)),
    (EXPERTS, ExpertsProblem, (3, 2, 96, 64, NVFP4()), (3, 70)),
    (EXPERTS, ExpertsProblem, (3, 2, 96, 32, MXFP4()), (3,)),
]
REAL = [
    (GATHER, StepProblem, (64, 151936), (1, 49)),
    (COMMIT, StepProblem, (64, 151936), (1, 49)),
    (SAMPLING, StepProblem, (64, 151936), (1, 49)),
    (SAMPLING, StepProblem, (64, 49155), (15,)),
    (ADD_NORM, NormProblem, (4096, 1e-6), (1, 3001)),
    (LINEAR, LinearProblem, (49155, 1024, False, torch.float32, None), (1, 49)),
    (LINEAR, LinearProblem, (5120, 2048, False, None, FP8()), (1, 97)),
    (LINEAR, LinearProblem, (2048, 4096, False, None, NVFP4()), (49,)),
    (ACTIVATION, ActivationProblem, (12288,), (1, 3001)),
    (ROTARY, RotaryProblem, (32, 8, 128, 64, 1e-6), (1, 3001)),
    (PREFILL_ATTENTION, AttentionProblem, (32, 8, 128, 64, 0.088, None, 64), (2, 97, 4501)),
    (PREFILL_ATTENTION, AttentionProblem, (32, 4, 128, 16, 0.088, 1000, 64), (3001,)),
    (PREFILL_ATTENTION, AttentionProblem, (8, 2, 256, 256, 0.06, None, 64), (777,)),
    (DECODE_ATTENTION, AttentionProblem, (32, 8, 128, 64, 0.088, None, 64), (1, 7, 49)),
    (DECODE_ATTENTION, AttentionProblem, (32, 4, 128, 16, 0.088, 1000, 64), (1, 49)),
    (DECODE_ATTENTION, AttentionProblem, (8, 2, 256, 256, 0.06, None, 64), (3,)),
    (ROUTING, RoutingProblem, (128, 8, True), (1, 3001)),
    (EXPERTS, ExpertsProblem, (128, 8, 2048, 768, None), (1, 3, 13, 49, 385, 3001)),
    (EXPERTS, ExpertsProblem, (16, 2, 2048, 768, FP8()), (7, 1501)),
    (EXPERTS, ExpertsProblem, (16, 2, 2048, 768, NVFP4()), (7, 1501)),
]


def problem_of(kind, sizes, device, dtype):
    """None stands for the run's own type, as a result's type or as a plain format."""
    if kind is LinearProblem:
        sizes = (*sizes[:3], sizes[3] or dtype, sizes[4])
    if kind in (LinearProblem, ExpertsProblem):
        sizes = (*sizes[:-1], sizes[-1] or Plain(dtype))
    return kind(device, dtype, *sizes)


def trials(cases):
    """Each route that an H100 admits for each case, with the row counts that it serves."""
    for operator, kind, sizes, row_counts in cases:
        for route in operator.routes:
            served = [rows for rows in row_counts if rows <= (route.max_rows or rows)]
            if served and not route.contract(problem_of(kind, sizes, INTERPRETED_H100, torch.float16)):
                yield operator, route, kind, sizes, served


def trial_name(trial):
    return f"{trial[1].name}-{'-'.join(map(str, trial[3]))}"
