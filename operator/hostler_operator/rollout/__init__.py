# SPDX-License-Identifier: Apache-2.0
"""The pure planner: what was observed goes in, and actions with their reasons come out."""
