# SPDX-License-Identifier: Apache-2.0
"""Each API: what its requests hold, how they become a job, and how its answers are written."""
