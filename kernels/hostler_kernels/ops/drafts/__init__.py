# SPDX-License-Identifier: Apache-2.0
"""The bookkeeping of a step with drafts: the plans that verify them, and those that make the next ones."""
