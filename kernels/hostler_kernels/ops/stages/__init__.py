# SPDX-License-Identifier: Apache-2.0
"""Stages: a product of a few rows, in one kernel with the small operators before and after it."""
