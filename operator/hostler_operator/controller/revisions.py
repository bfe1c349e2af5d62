# SPDX-License-Identifier: Apache-2.0
"""Stores revisions as ControllerRevisions, with what only the model hub can tell about them."""

import base64
import json

from hostler_api.defaults import Defaults
from hostler_api.engine_config import EngineConfig
from hostler_api.hub.source import Source
from hostler_api.quantity import to_bytes
from hostler_api.reasons import Reason
from hostler_api.reports import FailureReport
from hostler_api.spec.model import ModelSettings
from hostler_api.spec.pod import PodSettings
from hostler_operator.controller.writer import Writer
from hostler_operator.model_hub import memory_refusal, resolve_commit, trusted_store
from hostler_operator.policy import may_call_store
from hostler_operator.resources.gang import gang_for
from hostler_operator.resources.metadata import Manifest
from hostler_operator.resources.revision import (
    METADATA_PATCH_ANNOTATION,
    RECORD_KEY,
    MetadataPatch,
    Revision,
    controller_revision,
    make_revision,
    read_revision,
    record_digest,
)
from hostler_operator.rollout.children import Children
from hostler_operator.rollout.pod_metadata import metadata_patch
from hostler_operator.rollout.target import Target
from hostler_operator.semaphore import Released


def read_revisions(children: Children) -> dict[str, Revision]:
    return {name: read_revision(item) for name, item in children["ControllerRevision"].items()}


async def restore_revisions(writer: Writer, children: Children) -> None:
    """Restores each deleted ControllerRevision from the copy in its ConfigMap.

    A record that was made anew from today's defaults would change what its pods run, with no rollout. Whoever
    may edit ConfigMaps could write any pod into a copy, but could not write its digest into the status.
    """
    for name, config_map in children["ConfigMap"].items():
        copy = config_map.get("data", {}).get(RECORD_KEY)
        is_missing = copy is not None and name not in children["ControllerRevision"]
        if is_missing and record_digest(copy) == writer.status.record_digests.get(name):
            await _store(writer, Revision.model_validate_json(copy), children, is_repair=True)


async def store_target(
    writer: Writer,
    target: Target,
    pod: PodSettings,
    defaults: Defaults,
    children: Children,
    released: Released,
) -> Revision:
    """Stores the target if it is new, and any edit of the labels and annotations in the spec's `pod`."""
    if target.is_new:
        async with released():  # The hub may be slow.
            revision = await _new_revision(writer, target, defaults)
        await _store(writer, revision, children)
        message = f"Stored revision {target.name}, on {revision.image}."
        await writer.record_event(Reason.REVISION_CREATED, message)
    stored = children["ControllerRevision"][target.name]
    revision = read_revision(stored)
    patch = metadata_patch(revision, pod, defaults.pod)
    if target.overridden or patch == revision.metadata_patch:
        return revision
    await _store_metadata_patch(writer, stored, patch)
    message = f"The pods of {revision.name} get their new labels and annotations in place."
    await writer.record_event(Reason.POD_METADATA_CHANGED, message)
    return revision.model_copy(update={"metadata_patch": patch})


async def _new_revision(writer: Writer, target: Target, defaults: Defaults) -> Revision:
    """Asks the hub for the model's commit, and whether the model can fit the devices."""
    spec = target.remedied.spec
    # A remedy changes one setting and nothing else, so it keeps the weights that it was chosen for.
    commit = writer.status.model_commit if target.is_remedy and not writer.status.failed_revision else None
    store = await _open_store(writer, spec.model) if may_call_store(spec, defaults) else None
    commit = commit or await resolve_commit(spec.model, defaults.mirror, store)
    revision = await _with_gang(writer, make_revision(target.remedied, defaults, commit))
    error = await memory_refusal(
        EngineConfig.model_validate(revision.engine_config),
        spec,
        commit=commit,
        chart_mirror=defaults.mirror,
        gpu_memory=to_bytes(defaults.gpu_memory) if defaults.gpu_memory else None,
        store=store,
    )
    refusal = FailureReport(reason=error.reason, message=error.message) if error else None
    return revision.model_copy(update={"remedies": target.remedies or None, "refusal": refusal})


async def _with_gang(writer: Writer, revision: Revision) -> Revision:
    """The choice is stored, so that a scheduler that is installed later changes no replica that runs."""
    gang = gang_for(revision.pod_template["spec"])
    if revision.group is None or not await writer.api.serves(f"PodGroup.{gang}"):
        return revision
    return revision.model_copy(update={"group": revision.group.model_copy(update={"gang": gang})})


async def _open_store(writer: Writer, model: ModelSettings) -> Source:
    """Only a revision whose Secret the chart allows is stored. The preflight reports a missing one."""
    data: dict[str, str] = {}
    if reference := model.credentials_secret_ref:
        secret = await writer.api.get("Secret", writer.owner.namespace, reference.name) or {}
        data = secret.get("data") or {}
    credentials = {
        name: base64.b64decode(data[key]).decode(errors="replace")
        for name, key in model.credential_keys.items()
        if key in data
    }
    return await trusted_store(model, credentials)


async def _store_metadata_patch(writer: Writer, stored: Manifest, patch: MetadataPatch) -> None:
    annotations = {METADATA_PATCH_ANNOTATION: json.dumps(patch, sort_keys=True)}
    await writer.api.merge_patch(stored, {"metadata": {"annotations": annotations}})


async def _store(writer: Writer, revision: Revision, children: Children, is_repair: bool = False) -> None:
    """Writes the ControllerRevision, and adds it to `children`. One that only lost its labels is kept."""
    owner = writer.owner
    stored = children.objects["ControllerRevision"]
    unlabelled = await writer.api.get("ControllerRevision", owner.namespace, revision.name)
    if unlabelled is not None and owner.owns(unlabelled):
        labels = {"metadata": {"labels": owner.labels}}
        stored[revision.name] = await writer.api.merge_patch(unlabelled, labels)
        return
    number = 1 + max((item["revision"] for item in stored.values()), default=0)
    wanted = controller_revision(owner, revision, number)
    stored[revision.name] = await writer.ensure(wanted, children, is_repair)
