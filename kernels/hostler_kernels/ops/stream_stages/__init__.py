# SPDX-License-Identifier: Apache-2.0
"""Stages of Qwen's hyper-connections: what is added to each stream, with the norms around it."""
