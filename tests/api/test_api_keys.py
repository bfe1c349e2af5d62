# SPDX-License-Identifier: Apache-2.0
import json

import pytest

from hostler_api.api_keys import (
    KEY_VARIABLE,
    POLICY_VARIABLE,
    Keys,
    first_key,
    key_digest,
    parse_keys,
    replica_proof,
)
from hostler_operator.commands.qualification_io import api_key


@pytest.fixture(autouse=True)
def _no_key_from_outside(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


def admits(keys, key):
    return keys.identify([(b"authorization", b"Bearer " + key.encode())]) is not None


@pytest.mark.parametrize(
    ("content", "count", "first"),
    [
        (b"open sesame\n", 1, "open sesame"),
        (b"\xef\xbb\xbf\r\n  one \r\ntwo", 2, "one"),
        (b"tab\there", 1, "tab\there"),
        ("schlüssel\rtwo".encode(), 2, "schlüssel"),
        (b"\xff\xfe\nform\x0cfeed\nthree", 3, "three"),
    ],
)
def test_the_key_that_the_gates_send_is_one_that_the_engine_takes(content, count, first, tmp_path):
    assert (len(parse_keys(content)), first_key(content)) == (count, first)
    assert api_key({KEY_VARIABLE: content.decode(errors="surrogateescape")}) == first
    (tmp_path / "keys").write_bytes(content)
    keys = Keys(str(tmp_path / "keys"))
    assert admits(keys, first) and not admits(keys, first[:-1]) and not admits(keys, "open")


def test_a_proof_names_the_address_however_a_socket_spells_it():
    def proof(host):
        return replica_proof("token", "challenge", host, 8000)

    assert proof("::ffff:10.0.0.1") == proof("10.0.0.1") != proof("10.0.0.2")
    assert proof("fd00:0::1") == proof("fd00::1")


def test_the_environments_key_counts_only_without_a_file(monkeypatch, tmp_path):
    assert admits(Keys(None), "")
    monkeypatch.setenv(KEY_VARIABLE, "one")
    assert [admits(Keys(None), key) for key in ("one", "two")] == [True, False]
    assert not admits(Keys(str(tmp_path / "absent")), "one")
    monkeypatch.setenv(KEY_VARIABLE, "")
    assert not admits(Keys(None), "")


def test_each_policy_replaces_the_last_and_a_broken_one_lets_nobody_in(monkeypatch, tmp_path):
    policy, mounted = tmp_path / "policy", tmp_path / "keys"
    mounted.write_text("mounted")
    monkeypatch.setenv(POLICY_VARIABLE, str(policy))
    keys = Keys(str(mounted))
    for text, admitted in [
        (json.dumps({"keysFile": str(mounted)}), ["mounted"]),
        (json.dumps({"salt": "s", "digests": [key_digest(b"other", "s")]}), ["other"]),
        (json.dumps({"salt": "s", "digests": []}), []),
        (json.dumps({"open": True}), ["", "mounted", "other"]),
        *((broken, []) for broken in ("", "{}", "[true]", '{"open"')),
    ]:
        policy.write_text(text)
        assert [key for key in ("", "mounted", "other") if admits(keys, key)] == admitted, text


def test_an_open_policy_leaves_a_key_from_the_pods_environment_in_force(monkeypatch, tmp_path):
    (tmp_path / "policy").write_text('{"open": true}')
    monkeypatch.setenv(POLICY_VARIABLE, str(tmp_path / "policy"))
    monkeypatch.setenv(KEY_VARIABLE, "one")
    assert [admits(Keys(None), key) for key in ("", "one")] == [False, True]
