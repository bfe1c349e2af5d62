# SPDX-License-Identifier: Apache-2.0
"""The inference engine that a pod runs."""
