# SPDX-License-Identifier: Apache-2.0
"""A model cache's files.

`blobs/` holds each file once, under its checksum, and only after it has matched that. `commits/` holds each
commit's listing. A revision's folder links to its blobs, and appears by one rename when they are all there.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_operator.download.hub import FILES, File, Hub

_SPARE_BYTES = 64 * 2**20  # For the links, and for the first compiled kernels.


class Store:
    def __init__(self, root: Path) -> None:
        self._root = root
        for folder in ("blobs", "commits", "revisions"):
            (root / folder).mkdir(parents=True, exist_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Deployments that share a claim take turns, so none repeats or miscounts another's download."""
        with (self._root / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def pin(self, name: str, hub: Hub, revision: str) -> str:
        """The commit that the branch named at this revision's first attempt."""
        record = self._root / "revisions" / f"{name}.commit"
        if not record.exists():
            _write(record, hub.commit_of(revision).encode())
        return record.read_text()

    def listing(self, hub: Hub, commit: str) -> list[File]:
        record = self._root / "commits" / f"{hub.repository.replace('/', '--')}--{commit}.json"
        with suppress(FileNotFoundError, ValueError):
            return FILES.validate_json(record.read_bytes())
        files = hub.files(commit)
        _write(record, FILES.dump_json(files))
        return files

    def held_bytes(self, file: File) -> int:
        return file.size if self._has(file) else min(file.size, _size(self._partial(file)) or 0)

    def check_space(self, files: list[File]) -> None:
        missing = sum(file.size - self.held_bytes(file) for file in files)
        if missing and (free := shutil.disk_usage(self._root).free) < missing + _SPARE_BYTES:
            sizes = (
                f"needs {(missing + _SPARE_BYTES) / 2**30:.2f} GiB more, and has {free / 2**30:.2f} GiB free"
            )
            message = f"The model cache {sizes}. Raise model.cache.size, or grow or empty the claim."
            raise HostlerError(Reason.MODEL_CACHE_FULL, message)

    def fetch(self, hub: Hub, commit: str, file: File) -> None:
        """Goes on from what an earlier attempt left."""
        if self._has(file):
            return
        with self._partial(file).open("ab") as partial:
            if partial.tell() < file.size:
                with hub.read(commit, file, partial.tell()) as (offset, pieces):
                    partial.truncate(offset)
                    for piece in pieces:
                        partial.write(piece)
                        if (offset := offset + len(piece)) > file.size:
                            break
            partial.flush()
            os.fsync(partial.fileno())
        if _checksum(self._partial(file), file) != file.checksum:
            self._partial(file).unlink()
            message = (
                f"{file.name} of {hub.repository} does not match its checksum. Check the mirror and the disk."
            )
            raise HostlerError(Reason.MODEL_DOWNLOAD_FAILED, message)
        self._partial(file).replace(self._blob(file))

    def publish(self, name: str, files: list[File]) -> None:
        folder, draft = (self._root / "revisions" / (name + suffix) for suffix in ("", ".partial"))
        if not folder.exists():
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            for file in files:
                (draft / file.name).symlink_to(f"../../blobs/{file.checksum}")
            draft.rename(folder)

    def _has(self, file: File) -> bool:
        return _size(self._blob(file)) == file.size

    def _blob(self, file: File) -> Path:
        return self._root / "blobs" / file.checksum

    def _partial(self, file: File) -> Path:
        return self._blob(file).with_suffix(".partial")


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def _checksum(path: Path, file: File) -> str:
    is_large = len(file.checksum) == 64
    start = hashlib.sha256() if is_large else hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
    with path.open("rb") as content:
        return hashlib.file_digest(content, lambda: start).hexdigest()


def _write(path: Path, content: bytes) -> None:
    with (draft := path.with_name(f"{path.name}.partial")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
