# SPDX-License-Identifier: Apache-2.0
"""Autoscaling: from the replicas' metrics to their number."""
