# SPDX-License-Identifier: Apache-2.0
"""`spec.model`: where the model comes from and what it is called."""

import re
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from hostler_api.quantity import Size
from hostler_api.references import DNS_NAME, PATH_SEGMENTS, HttpUrl, KeyReference, ObjectName, ObjectReference
from hostler_api.schema import Rule, RuledSchema
from hostler_api.spec.resources import Resources

_HUB_NAME = r"[A-Za-z0-9_][-A-Za-z0-9_.]*"
_HOST = f"{DNS_NAME}(:[0-9]{{1,5}})?"
_TAG = "[A-Za-z0-9_][-A-Za-z0-9_.]{0,127}"
_DIGEST = "sha256:[0-9a-f]{64}"
_ADDRESSES = (
    f"hf://{_HUB_NAME}/{_HUB_NAME}",
    f"s3://[a-z0-9][-a-z0-9._]+{PATH_SEGMENTS}*/?",
    f"oci://{_HOST}(/[a-z0-9]([-a-z0-9._]*[a-z0-9])?)+(:{_TAG})?(@{_DIGEST})?",
    f"pvc://{DNS_NAME}{PATH_SEGMENTS}*/?",
    f"file://{PATH_SEGMENTS}+/?",
)
_SOURCE = f"^({'|'.join(_ADDRESSES)})$"
OCI_REVISION = f"{_TAG}|{_DIGEST}"
_OCI_WITHOUT_VERSION = "oci://[^/]+/[^:@]+"
# The sources that each take a revision of their own form.
_REVISIONS = {"hf://.*": "[^:]+", "s3://.*": "[0-9a-f]{40}", _OCI_WITHOUT_VERSION: OCI_REVISION}

DOWNLOADED_SCHEMES = ("hf", "s3", "oci")
# The environment variables by which a download learns of its store.
S3_ENDPOINT = "AWS_ENDPOINT_URL_S3"
S3_REGION = "AWS_REGION"
S3_KEY_ID = "AWS_ACCESS_KEY_ID"
S3_SECRET_KEY = "AWS_SECRET_ACCESS_KEY"
S3_SESSION_TOKEN = "AWS_SESSION_TOKEN"
REGISTRY_ENDPOINT = "HOSTLER_REGISTRY_ENDPOINT"
REGISTRY_AUTH = "HOSTLER_REGISTRY_AUTH"
STORE_VARIABLE_PREFIXES = ("AWS_", "HOSTLER_REGISTRY_")


def registry_origin(location: str) -> str:
    """Where the registry of `HOST/REPOSITORY` answers. As for Docker, one on loopback has no TLS."""
    host = location.partition("/")[0]
    scheme = "http" if host.partition(":")[0] in ("localhost", "127.0.0.1") else "https"
    return f"{scheme}://{'registry-1.docker.io' if host == 'docker.io' else host}"


def _only_with_a_size(field: str, attribute: str) -> Rule:
    return Rule(
        field,
        "applies only to a claim that Hostler makes; leave it out, or set size in place of claimName",
        f"!has(self.{field}) || !has(self.claimName)",
        lambda cache: getattr(cache, attribute) is None or cache.claim_name is None,
    )


class ModelCache(RuledSchema):
    claim_name: ObjectName | None = None
    """A claim of yours, which several deployments may share. Hostler never changes or deletes it."""
    size: Size | None = None
    """Makes the claim NAME-models, of this size. A larger size grows it, if its class allows."""
    storage_class_name: ObjectName | None = None
    """StorageClass of that claim. Default: the cluster's."""
    access_mode: Literal["ReadWriteOnce", "ReadWriteMany"] | None = None
    """ReadWriteOnce keeps all pods that use the claim on one node. It is the default with size."""
    reclaim_policy: Literal["Retain", "Delete"] | None = None
    """Whether that claim outlives the deployment. Default: Retain."""
    resources: Resources | None = None
    """What the download Job asks for. A change makes no new revision. Default: the chart's."""

    rules: ClassVar = (
        Rule(
            "size",
            "exactly one of size and claimName must be set",
            "has(self.size) != has(self.claimName)",
            lambda cache: (cache.size is None) != (cache.claim_name is None),
        ),
        _only_with_a_size("storageClassName", "storage_class_name"),
        _only_with_a_size("reclaimPolicy", "reclaim_policy"),
    )

    @property
    def is_on_one_node(self) -> bool:
        if self.access_mode is None:
            return self.size is not None
        return self.access_mode == "ReadWriteOnce"


def _only_for(field: str, attribute: str, *schemes: str) -> Rule:
    return Rule(
        field,
        f"applies only to an {' or '.join(f'{scheme}://' for scheme in schemes)} source",
        " || ".join(
            [f"!has(self.{field})", *(f"self.source.startsWith('{scheme}://')" for scheme in schemes)]
        ),
        lambda model: getattr(model, attribute) is None or model.scheme in schemes,
    )


class ModelSettings(RuledSchema):
    """Where the model comes from and what it is called."""

    source: str = Field(pattern=_SOURCE, max_length=1024)
    """hf://owner/name for the hub, s3://bucket/folder, oci://registry/repository:tag, pvc://claim/path for
    a claim, or file:///path for a node's folder."""
    revision: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_][-A-Za-z0-9_./:]*$", max_length=255)
    """For hf://, a branch, tag or commit (default: main). For oci://, a tag or digest (default: latest).
    For s3://, a status.modelCommit, which the folder must still match."""
    token_secret_ref: KeyReference | None = None
    """The Secret that holds the hub's token, for a gated or private model."""
    mirror: HttpUrl | None = None
    """A server to download from in place of the hub. Default: the chart's."""
    endpoint: str | None = Field(default=None, pattern=f"^https?://{_HOST}$", max_length=300)
    """The server of an s3:// or oci:// source, such as https://s3.example.com, with no path. Default: AWS, or
    the source's registry."""
    region: str | None = Field(default=None, pattern="^[A-Za-z0-9][-A-Za-z0-9]*$", max_length=63)
    """The region of an s3:// source. Default: us-east-1."""
    credentials_secret_ref: ObjectReference | None = None
    """For s3://, a Secret with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and perhaps AWS_SESSION_TOKEN. For
    oci://, one with .dockerconfigjson, as for pulling an image."""
    names: list[Annotated[str, Field(min_length=1, max_length=256)]] | None = Field(
        default=None, min_length=1, max_length=16
    )
    """Names that the API serves. The first labels the metrics. Default: metadata.name."""
    cache: ModelCache | None = None
    """A claim that keeps the download and the compiled kernels. It is filled before any replica starts."""

    rules: ClassVar = (
        Rule(  # The pattern refuses it too, but the API server's words for that are of no help.
            "source",
            "must not be a web address; write hf://owner/name, and put a branch or commit in revision",
            "!self.source.startsWith('http') && !self.source.startsWith('huggingface.co')",
            lambda model: not model.source.startswith(("http", "huggingface.co")),
        ),
        _only_for("revision", "revision", *DOWNLOADED_SCHEMES),
        Rule(
            "revision",
            "must be a branch, tag or commit for hf://, a status.modelCommit for s3://, "
            "or a tag or digest for an oci:// source that has neither",
            "!has(self.revision) || self.source.startsWith('pvc:') || self.source.startsWith('file:') || "
            + " || ".join(
                f"self.source.matches('^{source}$') && self.revision.matches('^({revision})$')"
                for source, revision in _REVISIONS.items()
            ),
            lambda model: (
                model.revision is None
                or any(
                    re.fullmatch(source, model.source) and re.fullmatch(revision, model.revision)
                    for source, revision in _REVISIONS.items()
                )
            ),
        ),
        _only_for("tokenSecretRef", "token_secret_ref", "hf"),
        _only_for("mirror", "mirror", "hf"),
        _only_for("endpoint", "endpoint", "s3", "oci"),
        _only_for("region", "region", "s3"),
        _only_for("credentialsSecretRef", "credentials_secret_ref", "s3", "oci"),
        Rule(
            "names",
            "must not repeat a name",
            "!has(self.names) || self.names.all(a, self.names.exists_one(b, a == b))",
            lambda model: len(set(model.names or [])) == len(model.names or []),
        ),
    )

    @property
    def scheme(self) -> str:
        return self.source.partition("://")[0]

    @property
    def location(self) -> str:
        return self.source.partition("://")[2]

    @property
    def is_downloaded(self) -> bool:
        """Whether the model comes over the network, and not from a volume."""
        return self.scheme in DOWNLOADED_SCHEMES

    @property
    def store_origin(self) -> str | None:
        """The scheme, host and port of the server of an s3:// or oci:// source."""
        if self.scheme == "s3":
            return self.endpoint or f"https://s3.{self.region or 'us-east-1'}.amazonaws.com"
        return (self.endpoint or registry_origin(self.location)) if self.scheme == "oci" else None

    @property
    def store_variables(self) -> dict[str, str]:
        """The environment variables that stand for `endpoint` and `region`."""
        values = {
            S3_ENDPOINT if self.scheme == "s3" else REGISTRY_ENDPOINT: self.endpoint,
            S3_REGION: self.region,
        }
        return {name: value for name, value in values.items() if value is not None}

    @property
    def credential_keys(self) -> dict[str, str]:
        """For each variable with a credential, its key in the Secret of `credentialsSecretRef`."""
        if self.scheme == "oci":
            return {REGISTRY_AUTH: ".dockerconfigjson"}
        return {name: name for name in (S3_KEY_ID, S3_SECRET_KEY, S3_SESSION_TOKEN)}
