# SPDX-License-Identifier: Apache-2.0
import triton
import triton.language as tl


@triton.jit
def store_far_away(pointer, offset):
    tl.store(pointer + offset, 1.0)
