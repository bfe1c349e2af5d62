# SPDX-License-Identifier: Apache-2.0
"""Downloads from a Hugging Face hub. `HF_TOKEN`, `HF_ENDPOINT` and `HF_HOME` apply as usual."""

import errno
import logging
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason

logger = logging.getLogger(__name__)

RETRY_SECONDS = (1.0, 4.0)
PROGRESS_SECONDS = 5.0
_GIVE_TOKEN = "give a token that may read it (HF_TOKEN, or the manifest's token Secret)"


class HubModel:
    """One repository. The first download fixes the commit, so a push in between cannot mix two."""

    def __init__(self, repository: str, revision: str | None, on_progress: Callable[[str], None]) -> None:
        self._repository = repository
        self._revision = revision
        self._on_progress = on_progress

    def download(self, patterns: list[str], expected_bytes: int = 0) -> Path:
        """Fetches the top-level files that match and are not yet cached, and returns their folder."""
        waits = list(RETRY_SECONDS)
        while True:
            try:
                folder = snapshot_download(
                    self._repository,
                    revision=self._revision,
                    allow_patterns=patterns,
                    ignore_patterns=["*/*"],
                    tqdm_class=self._progress_bar(expected_bytes),
                )
            except Exception as error:  # the hub's HTTP client and its transfer library each raise their own
                fault = self._explain(error)
                if fault.reason != Reason.MODEL_DOWNLOAD_FAILED or not waits:
                    raise fault from None
                logger.warning("%s Trying again in %g s.", fault.message, waits[0])
                time.sleep(waits.pop(0))
            else:
                self._revision = Path(folder).name
                return Path(folder)

    def explain_missing(self, name: str) -> HostlerError:
        """A download succeeds without a file when the hub is away, and also when there is no such file."""
        try:
            HfApi().model_info(self._repository, revision=self._revision)
        except Exception as error:
            return self._explain(error)
        message = f"{self._repository} has no {name}. Hostler loads only safetensors weights."
        return HostlerError(Reason.UNSUPPORTED_MODEL, message)

    def _explain(self, error: BaseException) -> HostlerError:
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        name = self._repository
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.HFValidationError):
            return HostlerError(Reason.INVALID_CONFIG, f"model.source must be hf://owner/name: {error}")
        if isinstance(error, errors.GatedRepoError):
            return HostlerError(
                Reason.MODEL_ACCESS_DENIED, f"{name} is gated. Accept its terms and {_GIVE_TOKEN}."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            message = f"{name} has no revision {self._revision!r}. Check model.revision."
            return HostlerError(Reason.MODEL_NOT_FOUND, message)
        if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
            message = f"The hub has no model {name}. Check the name; if the model is private, {_GIVE_TOKEN}."
            return HostlerError(Reason.MODEL_NOT_FOUND, message)
        if status in (401, 403):
            message = f"The hub refused {name} (HTTP {status}). Check the name, or {_GIVE_TOKEN}."
            return HostlerError(Reason.MODEL_ACCESS_DENIED, message)
        if isinstance(error, OSError) and error.errno in (
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EACCES,
            errno.EROFS,
        ):
            cause = (
                f"{constants.HF_HUB_CACHE}: {error.strerror}. The cache must be writable and hold the model"
            )
        else:
            cause = f"{constants.ENDPOINT}: {error}. Check the network, the proxy and the mirror"
        return HostlerError(
            Reason.MODEL_DOWNLOAD_FAILED, f"Cannot download {name}: {_without_secrets(cause)}."
        )

    def _progress_bar(self, expected_bytes: int) -> type[Any]:
        """A bar that writes log lines. The hub makes several, and the furthest along speaks."""
        said_at, said_bytes = time.monotonic(), 0
        repository, on_progress = self._repository, self._on_progress

        class LoggedBar(tqdm):
            monitor_interval = 0  # no thread that redraws a bar after its download has ended

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                kwargs.update(disable=False, leave=False, gui=True)  # as a GUI, it draws nothing itself
                super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]

            def display(self, *args: Any, **kwargs: Any) -> None:
                nonlocal said_at, said_bytes
                if self.unit != "B" or self.n <= said_bytes or time.monotonic() - said_at < PROGRESS_SECONDS:
                    return
                said_at, said_bytes = time.monotonic(), self.n
                total = max(self.total or 0, expected_bytes, self.n)
                progress = f"{self.n / 2**20:,.0f} of {total / 2**20:,.0f} MiB ({self.n / total:.0%})"
                logger.info("Downloading %s: %s", repository, progress)
                on_progress(progress)

        return LoggedBar


def _without_secrets(text: str) -> str:
    """Drops the passwords and signatures that URLs may carry."""
    return re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]*|(?<=Bearer )\S+", "", " ".join(text.split()))
