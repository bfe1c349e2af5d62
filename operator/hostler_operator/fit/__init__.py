# SPDX-License-Identifier: Apache-2.0
"""Whether a deployment fits its device, before it takes one."""
