# SPDX-License-Identifier: Apache-2.0
"""The error for faults that a user can mend."""

from hostler_api.reasons import Reason


class HostlerError(Exception):
    """Shown without a traceback, so its message must name the cause and the remedy."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
