# SPDX-License-Identifier: Apache-2.0
"""What a release stored opens whole. The files in stored/ are never edited: a new format adds one."""

import json
from pathlib import Path

from hostler_operator.qualify.evidence import Evidence
from hostler_operator.resources.metadata import Owner
from hostler_operator.resources.replica import stateful_set
from hostler_operator.resources.revision import read_revision

STORED = Path(__file__).with_name("stored")


def test_a_revision_of_format_1_keeps_its_record_and_still_makes_pods():
    stored = json.loads((STORED / "revision-1.json").read_text())
    revision = read_revision(stored)
    assert json.loads(revision.record) == stored["data"]  # Its digest is in the status.
    replica = stateful_set(Owner("demo", "default", "uid"), revision, 0, admitted=True)["spec"]
    assert replica["replicas"] == 2
    assert replica["template"]["spec"]["containers"][0]["image"] == stored["data"]["image"]


def test_evidence_of_format_1_loses_nothing_and_is_trusted():
    text = (STORED / "evidence-1.json").read_text()
    evidence = Evidence.parse(text)
    assert evidence.model_dump(exclude_unset=True) == json.loads(text)
    assert evidence.flaw() is None
