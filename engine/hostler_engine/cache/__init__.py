# SPDX-License-Identifier: Apache-2.0
"""The prefix cache's bookkeeping, which needs no torch, and under `tiers` the stores below the device."""
