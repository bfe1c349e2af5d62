# SPDX-License-Identifier: Apache-2.0
"""Copies between host and device that never make the host wait.

torch lends a pinned buffer again only once the copies that read it have ended.
"""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(target: Tensor, values: ArrayLike) -> None:
    """Queues a copy of `values` into `target`. It allocates nothing on the device."""
    staged = staging_for(target)
    staged.numpy()[...] = values
    target.copy_(staged, non_blocking=True)


def staging_for(target: Tensor) -> Tensor:
    """Returns an empty tensor on the host, from which `target` can be copied without a wait."""
    return torch.empty(target.shape, dtype=target.dtype, pin_memory=target.device.type != "cpu")


def download(values: Tensor) -> Tensor:
    """Queues a copy to the host. The result may be read once the work queued so far has ended."""
    return values.to("cpu", non_blocking=True)
