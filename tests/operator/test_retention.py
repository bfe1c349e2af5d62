# SPDX-License-Identifier: Apache-2.0
from hostler_api.defaults import Defaults
from hostler_operator.resources.metadata import REVISION_LABEL, Owner, name_of
from hostler_operator.resources.replica import claims
from hostler_operator.resources.revision import make_revision
from hostler_operator.rollout.children import Children
from hostler_operator.rollout.retention import expired_revisions, spare_claims
from tests.support.deployments import deployment

OWNER = Owner("demo", "default", "uid")


def by_name(items):
    return {name_of(item): item for item in items}


def test_five_unused_revisions_are_kept_with_their_evidence_and_without_their_configs():
    def stored(kind, number):
        return OWNER.child("v1", kind, f"r{number}", {REVISION_LABEL: f"r{number}"}) | {"revision": number}

    children = Children(
        {
            "ControllerRevision": by_name(stored("ControllerRevision", number) for number in range(8)),
            "ConfigMap": by_name(
                stored("ConfigMap", number) for number in (0, 7, "1-evidence", "2-evidence")
            ),
        }
    )
    expired = [
        (item["kind"], name_of(item)) for item in expired_revisions(children, in_use={"r0"}, previous="r1")
    ]
    assert expired == [("ControllerRevision", "r2"), ("ConfigMap", "r7"), ("ConfigMap", "r2-evidence")]


def test_a_claim_goes_only_if_nothing_mounts_it_and_it_is_empty_or_of_no_use():
    wanted, earlier = (
        make_revision(deployment(kvCache={"nvme": {"size": size}}), Defaults()) for size in ("2Gi", "1Gi")
    )

    def claim(revision, slot, phase):
        return claims(OWNER, revision, slot)[0] | {"status": {"phase": phase}}

    about_to_be_lent, warm, draining = (
        claim(wanted, 0, "Pending"),
        claim(wanted, 1, "Bound"),
        claim(earlier, 4, "Bound"),
    )
    spare = [claim(wanted, 2, "Pending"), claim(earlier, 3, "Bound")]
    pod = {"spec": {"volumes": [{"persistentVolumeClaim": {"claimName": name_of(draining)}}]}}
    children = Children(
        {"PersistentVolumeClaim": by_name([about_to_be_lent, warm, draining, *spare]), "Pod": {"pod": pod}}
    )
    assert spare_claims(OWNER, children, [wanted], busy={0}) == spare
