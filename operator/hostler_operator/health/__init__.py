# SPDX-License-Identifier: Apache-2.0
"""Why a replica does not serve."""
