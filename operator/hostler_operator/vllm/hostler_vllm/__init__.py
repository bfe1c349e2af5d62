# SPDX-License-Identifier: Apache-2.0
"""The supervisor of a vLLM pod.

A revision carries these files into an image that is not ours, so they use only the standard library of
Python 3.10, and import each other relatively.
"""
