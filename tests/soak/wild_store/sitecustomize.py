# SPDX-License-Identifier: Apache-2.0
"""With this folder on PYTHONPATH, a core writes far outside its device memory once a file appears."""

import os
import sys
import threading
import time
from pathlib import Path


def store_when_asked(trigger):
    while not trigger.exists():
        time.sleep(0.05)
    trigger.unlink()
    import torch
    from wild_kernel import store_far_away

    store_far_away[(1,)](torch.zeros(1, device="cuda"), 2**44)


if "hostler_engine.core" in sys.orig_argv:
    threading.Thread(target=store_when_asked, args=[Path(os.environ["WILD_STORE"])], daemon=True).start()
