# SPDX-License-Identifier: Apache-2.0
"""Tests on a real cluster. As a package, they share one cluster and remove it when they are done."""
