# SPDX-License-Identifier: Apache-2.0
"""Tensor-free values that pass between the server, the scheduler and the ranks."""
