# SPDX-License-Identifier: Apache-2.0
"""Sorts a MoE layer's assignments by expert, on the device.

An assignment is one token with one of its experts.
Its index is token x top_k + the expert's index in the top-k.

There are two sorts, for two kinds of GEMM. `expert_lists.py` keeps token order and fixes no tile size, for
kernels that search the experts' counts for their tiles and for slices of a batch. `row_tiles.py` writes the
finished table of tiles in the same launch, for kernels whose thread blocks are too short-lived to search.
"""
