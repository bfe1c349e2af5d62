# SPDX-License-Identifier: Apache-2.0
"""Measures an OpenAI-compatible server over HTTP. `docs/benchmark.md` gives the method."""
