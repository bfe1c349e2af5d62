# SPDX-License-Identifier: Apache-2.0
"""Decides what each step runs. It works on integers and lists, and imports no torch."""
