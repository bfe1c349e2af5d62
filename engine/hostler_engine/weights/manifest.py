# SPDX-License-Identifier: Apache-2.0
"""A checkpoint's SHA256SUMS: what `sha256sum` prints, which must cover every weight file."""

import hashlib
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_engine.model_files import read_text
from hostler_engine.weights.index import corrupt

MANIFEST = "SHA256SUMS"


def check_sums(folder: Path, examples: Mapping[str, str]) -> None:
    """Of those files, each given with a tensor that it holds. A checkpoint need not have a manifest."""
    if (text := read_text(folder / MANIFEST, Reason.CORRUPT_WEIGHTS, errors="replace")) is None:
        return
    sums = {home: digest.lower() for digest, home in re.findall(r"(?m)^(\w{64}) [ *](?:\./)?(.+)$", text)}

    def check(home: str) -> None:
        if home not in sums:
            message = f"{MANIFEST} has no sum for {home}. Write it anew with sha256sum, or remove it."
            raise HostlerError(Reason.CORRUPT_WEIGHTS, message)
        with (folder / home).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != sums[home]:
                raise corrupt(f"{home}, which holds the tensor {examples[home]}, fails its sum in {MANIFEST}")

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(check, examples))
