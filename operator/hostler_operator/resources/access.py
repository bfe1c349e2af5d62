# SPDX-License-Identifier: Apache-2.0
"""Lays the present spec's `auth` over a revision's pod template and files, whatever it was stored with."""

import copy
import json
from pathlib import PurePosixPath

from hostler_api.api_keys import POLICY_VARIABLE, SERVING_FILE, Policy, key_digest
from hostler_api.deployment import GROUP
from hostler_api.references import KeyReference
from hostler_api.spec.volumes import OWN_VOLUME_PREFIX
from hostler_operator.policy import Access
from hostler_operator.resources.comparison import short_hash
from hostler_operator.resources.metadata import SERVING_LABEL, Manifest, annotations_of
from hostler_operator.resources.pod_template import engine_container
from hostler_operator.resources.volumes import API_KEYS_FILE, CONFIG_FILE, Mount, auth_mount
from hostler_operator.vllm.hostler_vllm.settings import SETTINGS_FILE

POLICY_ANNOTATION = f"{GROUP}/access"
STATE_ANNOTATION = f"{GROUP}/access-state"
PENDING = "Pending"
"""The pod's policy has changed, and its engine has not yet said that it follows."""
UNSUPPORTED = "Unsupported"
"""The pod can follow the spec only by being made anew."""

_POLICY_FILE = PurePosixPath("/etc/hostler/access/policy")
_POLICY_FIELDS = {
    _POLICY_FILE.name: f"metadata.annotations['{POLICY_ANNOTATION}']",
    SERVING_FILE: f"metadata.labels['{SERVING_LABEL}']",
}
_POLICY_ITEMS = [
    {"path": name, "fieldRef": {"apiVersion": "v1", "fieldPath": field}}
    for name, field in _POLICY_FIELDS.items()
]
# The kubelet rewrites these files as soon as the pod changes, where a ConfigMap may take a minute.
_POLICY_MOUNT = Mount(
    "access",
    _POLICY_FILE.parent,
    {"downwardAPI": {"items": _POLICY_ITEMS}},
    read_only=True,
)
_AUTH_VOLUME = f"{OWN_VOLUME_PREFIX}auth"


def policy_id(access: Access) -> str:
    """A hash that changes with the source of the keys, and not with the keys themselves."""
    return short_hash([access.is_open, access.secret.model_dump() if access.secret else None])


def policy_text(access: Access, keys: list[bytes] | None = None, salt: str = "") -> str:
    """The policy as the engine reads it. A pod that does not mount the Secret gets its `keys` as digests."""
    policy: Policy = {"id": policy_id(access), "sharePrefixCache": access.shares_cache}
    if access.token is not None:
        policy["token"] = access.token
    if access.is_open:
        policy["open"] = True
    elif keys is not None:
        policy["salt"] = salt
        policy["digests"] = sorted({key_digest(key, salt) for key in keys})
    elif access.secret is not None:
        policy["keysFile"] = str(API_KEYS_FILE)
    return json.dumps(policy, sort_keys=True)


def secure_template(template: Manifest, access: Access) -> Manifest:
    """The template with the policy and the keys mounted. An engine that knows no policy uses the keys."""
    template = copy.deepcopy(template)
    pod = template["spec"]
    engine = engine_container(pod["containers"])
    mounts = [_POLICY_MOUNT, *([auth_mount(access.secret)] if access.secret else [])]
    ours = (_AUTH_VOLUME, _POLICY_MOUNT.volume["name"])
    volume_mounts = [item for item in engine.get("volumeMounts", []) if item["name"] not in ours]
    taken = {item["mountPath"] for item in volume_mounts}  # pod.volumeMounts replace ours.
    volume_mounts += [mount.volume_mount for mount in mounts if str(mount.path) not in taken]
    engine["volumeMounts"] = volume_mounts
    variables = [item for item in engine.get("env", []) if item["name"] != POLICY_VARIABLE]
    engine["env"] = [{"name": POLICY_VARIABLE, "value": str(_POLICY_FILE)}, *variables]
    volumes = [item for item in pod.get("volumes", []) if item["name"] not in ours]
    pod["volumes"] = [*volumes, *(mount.volume for mount in mounts)]
    template["metadata"]["annotations"] = annotations_of(template) | {POLICY_ANNOTATION: policy_text(access)}
    return template


def secure_files(files: dict[str, str], access: Access) -> dict[str, str]:
    """Sets the keys' file in a revision's ConfigMap. Only an engine that knows no policy reads it there."""
    files = dict(files)
    keys_file = None if access.is_open else str(API_KEYS_FILE)
    if CONFIG_FILE.name in files:
        config = json.loads(files[CONFIG_FILE.name])
        config.pop("apiKeysFile", None)
        config |= {"apiKeysFile": keys_file} if keys_file else {}
        files[CONFIG_FILE.name] = json.dumps(config, sort_keys=True)
    if SETTINGS_FILE in files:
        files[SETTINGS_FILE] = json.dumps(json.loads(files[SETTINGS_FILE]) | {"keys_file": keys_file})
    return files


def mounted_secret(pod: Manifest) -> KeyReference | None:
    """The Secret of API keys that a pod or a pod template mounts."""
    for volume in pod["spec"].get("volumes", []):
        if volume["name"] == _AUTH_VOLUME:
            for item in volume.get("secret", {}).get("items", []):
                return KeyReference(name=volume["secret"]["secretName"], key=item["key"])
    return None


def takes_policy(pod: Manifest) -> bool:
    return any(volume["name"] == _POLICY_MOUNT.volume["name"] for volume in pod["spec"].get("volumes", []))


def given_policy_id(pod: Manifest) -> str | None:
    """The id of a pod's policy. A pod that takes none keeps to the Secret that it mounts, or is open."""
    if not takes_policy(pod):
        secret = mounted_secret(pod)
        return policy_id(Access(is_open=secret is None, secret=secret))
    try:
        return str(json.loads(annotations_of(pod)[POLICY_ANNOTATION])["id"])
    except (ValueError, LookupError, TypeError):
        return None


def access_state(pod: Manifest) -> str | None:
    """PENDING, UNSUPPORTED, or None if the pod is known to follow the policy that it was given."""
    return annotations_of(pod).get(STATE_ANNOTATION)


def followed_secret(pod: Manifest, access: Access) -> KeyReference | None:
    """The Secret whose keys the pod accepts."""
    return mounted_secret(pod) if access_state(pod) == UNSUPPORTED else access.secret


def is_withheld(pod: Manifest, access: Access | None) -> bool:
    """Whether the pod stays out of the Service, since it may let in someone whom the spec does not."""
    return access is not None and not access.is_open and access_state(pod) is not None
