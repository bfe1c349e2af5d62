# SPDX-License-Identifier: Apache-2.0
"""The soaks' measure of growth sees a leak, and takes no change of role for one."""

from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.soak.footprints import Footprints


def leaks(roles, opened_at):
    """By stint, whether this process seems to leak if it opens ten files before one of the samples."""
    footprints, process = Footprints(), psutil.Process()
    with ExitStack() as stack:
        for number, role in enumerate(roles):
            for _ in range(10 * (number == opened_at)):
                stack.enter_context(Path(__file__).open())
            footprints.sample(role, process)
    return [(trend.name, trend.files[1] - trend.files[0] > 5) for trend in footprints.trends(least_seconds=0)]


def test_files_that_are_opened_late_in_one_role_count():
    assert leaks(["active"] * 9, opened_at=6) == [("active", True)]


def test_two_stints_in_one_role_are_not_compared():
    roles = ["active"] * 6 + ["standby"] * 3 + ["active"] * 3
    assert leaks(roles, opened_at=9) == [("active", False), ("standby", False), ("active", False)]
