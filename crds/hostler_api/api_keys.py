# SPDX-License-Identifier: Apache-2.0
"""API keys: how they are written, who gets in, and whose cache a request may use.

Beside its users' keys, a deployment has an internal token, which its replicas share with their gates, routers
and gateways. Only signatures made with it are ever sent.

This file also travels to vLLM's pods, so it imports only the standard library of Python 3.10.
"""

import hashlib
import hmac
import ipaddress
import json
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

logger = logging.getLogger(__name__)

KEY_VARIABLE = "HOSTLER_API_KEY"
POLICY_VARIABLE = "HOSTLER_ACCESS_FILE"
POLICY_HEADER = "x-hostler-access"
TOKEN_VARIABLE = "HOSTLER_INTERNAL_TOKEN"
CHALLENGE_HEADER = "x-hostler-challenge"
PROOF_HEADER = "x-hostler-proof"
NOT_SERVING = "not-serving"
"""What a pod that is not in its Service, such as a candidate, gives in place of a proof."""
SERVING_FILE = "serving"
"""It lies beside the policy, and holds the label by which the Service selects the pod."""
MISSING_KEY = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or in x-api-key."
_DIGEST_ROUNDS = 1000  # They slow guessing down, yet a wrong key costs the server less than a millisecond.


class Policy(TypedDict, total=False):
    """What the operator tells a pod. With none of `open`, `keysFile` and `digests`, nobody gets in."""

    id: str
    """The engine reports it in POLICY_HEADER on /ready, so that the operator knows when a change holds."""
    open: bool
    keysFile: str
    digests: list[str]
    """The keys of a Secret that the pod does not mount, by `key_digest`."""
    salt: str
    sharePrefixCache: bool
    token: str
    """The internal token."""


def parse_keys(content: bytes) -> list[bytes]:
    """Each line is one key. Spaces inside a key count, and those around it do not."""
    lines = content.removeprefix(b"\xef\xbb\xbf").splitlines()
    return [line.strip() for line in lines if line.strip()]


def first_key(content: bytes) -> str | None:
    """The key that Hostler's own clients send: the first that is printable UTF-8."""
    keys = (key.decode(errors="surrogateescape") for key in parse_keys(content))
    return next((key for key in keys if key.replace("\t", " ").isprintable()), None)


def key_digest(key: bytes, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", key, salt.encode(), _DIGEST_ROUNDS, dklen=16).hex()


def sign(token: str, text: str) -> str:
    return hmac.digest(os.fsencode(token), text.encode(), "sha256").hex()


def replica_proof(token: str, challenge: str, host: str, port: int) -> str:
    """What a replica answers to a challenge that reaches it at that IP address.

    Since the address is signed, another pod gains nothing by passing the challenge on to a real replica.
    """
    address = ipaddress.ip_address(host)
    address = getattr(address, "ipv4_mapped", None) or address  # A dual-stack socket gives IPv4 as IPv6.
    return sign(token, f"replica {address} {port} {challenge}")


@dataclass(frozen=True)
class Caller:
    """Whoever sent a request that may come in."""

    key_hash: bytes = b""
    """The SHA-256 of the key. It is empty where the API is open."""
    shares_cache: bool = True

    def cache_salt(self, requested: str) -> str:
        """No salt that another key may request leads to the same result."""
        if self.shares_cache:
            return requested
        return hashlib.sha256(self.key_hash + requested.encode(errors="surrogatepass")).hexdigest()


class Keys:
    """The keys come from a file, or else from the environment. With neither, the API is open.

    In a pod, the operator's policy replaces both arguments. The files live in memory, so reading them for
    each request is cheap, and a revoked key dies at once.
    """

    def __init__(self, file: str | None, shares_cache: bool = False) -> None:
        self._own: Policy = {"open": True} if file is None else {"keysFile": file}
        self._own["sharePrefixCache"] = shares_cache
        self._policy_file = os.environ.get(POLICY_VARIABLE)
        self._variable = os.environb.get(KEY_VARIABLE.encode())
        self._token = os.environ.get(TOKEN_VARIABLE)
        self._sources: tuple[bytes, bytes | None] | None = None
        self._policy = self._own
        self._is_open = False
        self._hashes: set[bytes] = set()
        self._refresh()

    @property
    def policy_id(self) -> str:
        self._refresh()
        return self._policy.get("id", "")

    @property
    def token(self) -> str | None:
        self._refresh()
        return self._policy.get("token") or self._token

    def ready_headers(
        self, headers: Iterable[tuple[bytes, bytes]], server: tuple[str, int]
    ) -> list[tuple[bytes, bytes]]:
        """Returns the headers that answer /ready, given the request's and the address that it came to."""
        answer = {POLICY_HEADER: self.policy_id}
        if (challenge := dict(headers).get(CHALLENGE_HEADER.encode())) and (token := self.token):
            proof = replica_proof(token, challenge.decode("latin-1"), *server)
            answer[PROOF_HEADER] = proof if self._is_serving() else NOT_SERVING
        return [(name.encode(), value.encode()) for name, value in answer.items()]

    def identify(self, headers: Iterable[tuple[bytes, bytes]]) -> Caller | None:
        """Takes a request's ASGI headers, and returns None if it may not come in."""
        self._refresh()
        if self._is_open:
            return Caller()
        named = dict(headers)
        scheme, _, token = named.get(b"authorization", b"").partition(b" ")
        offers = [named.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        for key in filter(None, map(bytes.strip, offers)):
            key_hash = hashlib.sha256(key).digest()  # Comparing hashes, the time taken says nothing of a key.
            if key_hash in self._hashes or self._has_digest_of(key):
                self._hashes.add(key_hash)
                return Caller(key_hash, self._policy.get("sharePrefixCache", False))
        return None

    def _is_serving(self) -> bool:
        if not self._policy_file:
            return True
        label = Path(self._policy_file).with_name(SERVING_FILE)
        return not label.exists() or _read(str(label)) == b"true"

    def _has_digest_of(self, key: bytes) -> bool:
        digests = self._policy.get("digests")
        return digests is not None and key_digest(key, self._policy.get("salt", "")) in digests

    def _refresh(self) -> None:
        text = _read(self._policy_file) if self._policy_file else b""
        if self._policy_file and (self._sources is None or text != self._sources[0]):
            self._policy = _parse_policy(text)
        content = self._variable if self._policy.get("open") else _read(self._policy.get("keysFile"))
        if (text, content) == self._sources:
            return
        self._sources = text, content
        self._is_open = content is None
        self._hashes = {hashlib.sha256(key).digest() for key in parse_keys(content or b"")}
        source = self._policy.get("keysFile") or (KEY_VARIABLE if self._policy.get("open") else "spec.auth")
        if count := len(self._hashes) + len(self._policy.get("digests", [])):
            logger.info("Accepting %d API keys from %s", count, source)
        elif not self._is_open:
            logger.warning("%s is empty or unreadable, so every request is refused", source)


def _read(file: str | None) -> bytes:
    try:
        return Path(file).read_bytes() if file else b""
    except OSError:
        return b""


def _parse_policy(text: bytes) -> Policy:
    try:
        policy: Policy = json.loads(text)
    except ValueError:
        return {}
    return policy if isinstance(policy, dict) else {}
