# SPDX-License-Identifier: Apache-2.0
"""What runs once in a step, before a draft layer or after the last layer."""
