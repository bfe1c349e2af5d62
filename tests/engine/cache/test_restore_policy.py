# SPDX-License-Identifier: Apache-2.0
import pytest

from hostler_engine.cache.restore_policy import TRUSTED_SECONDS, Speed, worth_reading


def speed(tokens_per_second, clock=lambda: 0.0):
    measured = Speed(clock)
    measured.observe(tokens_per_second, 1)
    return measured


FAST, SLOW, UNKNOWN = speed(1000), speed(40), Speed()


@pytest.mark.parametrize(
    ("blocks", "count"),
    [
        ([FAST, FAST], 2),
        ([SLOW, SLOW], 0),
        ([FAST, SLOW, SLOW], 1),
        ([SLOW, FAST], 0),
        ([SLOW, FAST, FAST], 3),  # what follows pays for the slow block
        ([UNKNOWN], 1),
    ],
)
def test_it_reads_the_prefix_that_saves_the_most(blocks, count):
    assert worth_reading(blocks, speed(100)) == count


def test_it_reads_until_a_prefill_has_been_measured():
    assert worth_reading([SLOW], UNKNOWN) == 1


def test_a_slow_tier_gets_another_try():
    now = 0.0
    disk = speed(1, lambda: now)
    assert worth_reading([disk], FAST) == 0
    now += TRUSTED_SECONDS
    assert worth_reading([disk], FAST) == 1
