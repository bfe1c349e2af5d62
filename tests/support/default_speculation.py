# SPDX-License-Identifier: Apache-2.0
"""Has an engine on a CPU settle an unset `engine.speculation` as it would on a roomy GPU."""

from hostler_api.fit import Hardware
from hostler_engine.worker import startup


def choose_as_on_a_gpu(set_attribute=setattr, taken=0):
    set_attribute(startup, "_measure_gpu", lambda *_: Hardware(80 * 2**30, is_gpu=True, taken=taken))
