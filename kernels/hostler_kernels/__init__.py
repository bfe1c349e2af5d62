# SPDX-License-Identifier: Apache-2.0
"""Tensor operators: a torch reference for each, and fast routes admitted by contract."""
