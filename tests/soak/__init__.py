# SPDX-License-Identifier: Apache-2.0
"""Long runs under faults. Their names keep them out of `make test`."""
