# SPDX-License-Identifier: Apache-2.0
"""The HTTP API. It runs in the supervisor's process and imports no torch."""
