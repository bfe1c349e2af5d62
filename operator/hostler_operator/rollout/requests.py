# SPDX-License-Identifier: Apache-2.0
"""What users ask of a rollout without changing the spec. Each request names its revision."""

from dataclasses import dataclass

from hostler_api.deployment import GROUP

PROMOTE = f"{GROUP}/promote"
PROMOTE_REASON = f"{GROUP}/promote-reason"
APPROVE = f"{GROUP}/approve"
ROLLBACK_FROM = f"{GROUP}/rollback-from"
ROLLBACK_TO = f"{GROUP}/rollback-to"


@dataclass(frozen=True)
class Requests:
    annotations: dict[str, str]

    def promotion_of(self, revision: str) -> str | None:
        """The user's reason, if the revision is promoted."""
        if self.annotations.get(PROMOTE) != revision:
            return None
        return self.annotations.get(PROMOTE_REASON, "")[:500] or "no reason was given"

    def approves(self, revision: str) -> bool:
        return revision in (self.annotations.get(APPROVE), self.annotations.get(ROLLBACK_TO))

    def rollback_of(self, spec_revision: str) -> str | None:
        """The revision to run in place of the spec's."""
        return (
            self.annotations.get(ROLLBACK_TO)
            if self.annotations.get(ROLLBACK_FROM) == spec_revision
            else None
        )
