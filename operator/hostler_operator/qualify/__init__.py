# SPDX-License-Identifier: Apache-2.0
"""Proves a server's answers: gates, the evidence that they leave, and the verdict on that evidence."""
