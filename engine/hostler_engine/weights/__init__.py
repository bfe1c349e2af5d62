# SPDX-License-Identifier: Apache-2.0
"""Where a model's tensors come from, and how they reach the device."""
