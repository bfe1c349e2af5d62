# SPDX-License-Identifier: Apache-2.0
"""What a Job is to check of a revision's model, with the token, mirror and proxy of the revision's pods."""

from hostler_api.engine_config import EngineConfig
from hostler_api.spec.model import ModelSettings
from hostler_operator.resources.model_cache import Download
from hostler_operator.resources.revision import Revision

_WHERE_AND_HOW = (
    "source",
    "revision",
    "tokenSecretRef",
    "mirror",
    "endpoint",
    "region",
    "credentialsSecretRef",
)
_OWN_HUB_CACHE = {"HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"}


def check_only_download(revision: Revision, current: Revision, chart_mirror: str | None) -> Download | None:
    """What to check for a revision with no cache, whose pod would find a fault only once it had the GPUs.

    By then the old pod's copy has gone too, so a hub that refuses would leave nothing to roll back to. There
    is nothing to check where the same model loads today, and the operator itself has just pinned it.
    """
    model = ModelSettings.model_validate(revision.spec["model"])
    variables = {variable["name"] for variable in revision.spec.get("pod", {}).get("env", [])}
    if not model.is_downloaded or "runtime" in revision.spec or variables & _OWN_HUB_CACHE:
        return None
    engine = EngineConfig.model_validate(revision.engine_config).engine
    was = EngineConfig.model_validate(current.engine_config).engine
    is_same_model = (
        all(revision.spec["model"].get(field) == current.spec["model"].get(field) for field in _WHERE_AND_HOW)
        and revision.model_commit == current.model_commit
        and (engine.load_format, engine.speculation) == (was.load_format, was.speculation)
        and "runtime" not in current.spec
    )
    is_planned = (
        model.scheme == "hf" and model.token_secret_ref is None and model.mirror in (None, chart_mirror)
    )
    has_hub_answered = revision.model_commit not in (None, model.revision)
    if is_same_model and is_planned and has_hub_answered:
        return None
    return Download.of(model, revision.model_commit, revision.name, engine)
