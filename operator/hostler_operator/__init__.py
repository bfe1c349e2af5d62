# SPDX-License-Identifier: Apache-2.0
"""The Kubernetes operator and the `hostler` command."""

__version__ = "0.1.0"
