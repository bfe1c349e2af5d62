# SPDX-License-Identifier: Apache-2.0
"""Splits a model's streamed text into reasoning, content and tool calls."""
