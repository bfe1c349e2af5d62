# SPDX-License-Identifier: Apache-2.0
"""What a Hugging Face hub lists for a model, and its files' bytes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

import httpx
from pydantic import BaseModel, Field, TypeAdapter

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_operator.model_hub import HUB

_GIVE_TOKEN = "set model.tokenSecretRef to a token that may read it"


class File(BaseModel, frozen=True):
    name: str
    size: int = Field(ge=0)
    checksum: str = Field(pattern="^([0-9a-f]{40}|[0-9a-f]{64})$")
    """Git's SHA-1 of a small file, or the SHA-256 of a large one."""


FILES = TypeAdapter(list[File])


class Hub:
    """`HF_ENDPOINT`, `HF_TOKEN`, the proxy variables and `SSL_CERT_FILE` apply."""

    def __init__(self, repository: str) -> None:
        self.repository = repository
        token = os.environ.get("HF_TOKEN", "").strip()
        headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {})
        try:
            self._http = httpx.Client(
                base_url=os.environ.get("HF_ENDPOINT") or HUB,
                headers=headers,
                follow_redirects=True,  # The token is not sent on to another host.
                timeout=30,
            )
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            fields = "model.tokenSecretRef, model.mirror, pod.proxy, pod.caBundle or pod.env"
            message = f"The download cannot begin ({type(error).__name__}). Mend {fields}."
            raise HostlerError(Reason.INVALID_CONFIG, message) from None

    def commit_of(self, revision: str) -> str:
        if re.fullmatch("[0-9a-f]{40}", revision):
            return revision
        with self._get(f"/api/models/{self.repository}/revision/{quote(revision, safe='')}") as answer:
            answer.read()
            if not re.fullmatch("[0-9a-f]{40}", commit := str(answer.json()["sha"])):
                raise ValueError("not a commit")
            return commit

    def files(self, commit: str) -> list[File]:
        """Those at the top level."""
        found: list[File] = []
        page: str | None = f"/api/models/{self.repository}/tree/{commit}"
        while page:
            with self._get(page) as answer:
                answer.read()
                found += [
                    File(name=entry["path"], size=entry["size"], checksum=(entry.get("lfs") or entry)["oid"])
                    for entry in answer.json()
                    if entry["type"] == "file" and re.fullmatch(r"[^./\0][^/\0]*", entry["path"])
                ]
                # A mirror may link to the hub itself, so only the cursor is taken from the link.
                following = answer.links.get("next", {}).get("url")
                page = following and f"{page.partition('?')[0]}?{following.partition('?')[2]}"
        return found

    @contextmanager
    def read(self, commit: str, file: File, offset: int) -> Iterator[tuple[int, Iterator[bytes]]]:
        """Yields the offset that the server really begins at, and the bytes from there."""
        path = f"/{self.repository}/resolve/{commit}/{quote(file.name)}"
        with self._get(path, {"Range": f"bytes={offset}-"} if offset else {}) as answer:
            yield offset if answer.status_code == httpx.codes.PARTIAL_CONTENT else 0, answer.iter_bytes()

    @contextmanager
    def _get(self, path: str, headers: dict[str, str] | None = None) -> Iterator[httpx.Response]:
        try:
            with self._http.stream("GET", path, headers=headers) as answer:
                if not answer.is_success:
                    raise self._refusal(answer)
                yield answer
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            # The error's own text may quote a signed URL or the token.
            raise self._failure(type(error).__name__) from None

    def _refusal(self, answer: httpx.Response) -> HostlerError:
        name, code = self.repository, answer.headers.get("X-Error-Code")
        if code == "RevisionNotFound":
            return HostlerError(Reason.MODEL_NOT_FOUND, f"{name} has no such revision. Check model.revision.")
        if code == "RepoNotFound" or answer.status_code == httpx.codes.NOT_FOUND:
            message = f"The hub has no model {name}. Check the name; if the model is private, {_GIVE_TOKEN}."
            return HostlerError(Reason.MODEL_NOT_FOUND, message)
        if answer.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            message = f"{name} is gated, private or misspelt. Accept its terms, and {_GIVE_TOKEN}."
            return HostlerError(Reason.MODEL_ACCESS_DENIED, message)
        return self._failure(f"HTTP {answer.status_code}")

    def _failure(self, cause: str) -> HostlerError:
        remedy = "Check model.mirror, pod.proxy and pod.caBundle."
        return HostlerError(
            Reason.MODEL_DOWNLOAD_FAILED, f"Cannot download {self.repository} ({cause}). {remedy}"
        )
