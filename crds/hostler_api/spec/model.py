# SPDX-License-Identifier: Apache-2.0
"""`spec.model`: where the model comes from and what it is called."""

from typing import Annotated, ClassVar

from pydantic import Field

from hostler_api.quantity import Size
from hostler_api.references import DNS_NAME, PATH_SEGMENTS, HttpUrl, KeyReference, ObjectName
from hostler_api.rules import Rule, RuledSchema
from hostler_api.schema import Schema

_HUB_NAME = r"[A-Za-z0-9_][-A-Za-z0-9_.]*"
_SOURCE = f"^(hf://{_HUB_NAME}/{_HUB_NAME}|pvc://{DNS_NAME}{PATH_SEGMENTS}*/?|file://{PATH_SEGMENTS}+/?)$"


class ModelCache(Schema):
    """A claim for each replica that keeps the download and the compiled kernels from pod to pod."""

    size: Size
    """Size of each claim."""
    storage_class_name: ObjectName | None = None
    """StorageClass of the claims. Default: the cluster's."""


def _only_for_the_hub(field: str, attribute: str) -> Rule:
    return Rule(
        field,
        "applies only to an hf:// source",
        f"!has(self.{field}) || self.source.startsWith('hf://')",
        lambda model: getattr(model, attribute) is None or model.scheme == "hf",
    )


class ModelSpec(RuledSchema):
    """Where the model comes from and what it is called."""

    source: str = Field(pattern=_SOURCE, max_length=1024)
    """hf://owner/name for the hub, pvc://claim/path for a claim, or file:///path for a node's folder."""
    revision: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_][-A-Za-z0-9_./]*$", max_length=255)
    """Branch, tag or commit of an hf:// source. Default: main."""
    token_secret_ref: KeyReference | None = None
    """The Secret that holds the hub's token, for a gated or private model."""
    mirror: HttpUrl | None = None
    """A server to download from in place of the hub. Default: the chart's."""
    names: list[Annotated[str, Field(min_length=1, max_length=256)]] | None = Field(
        default=None, min_length=1, max_length=16
    )
    """Names that the API serves. The first labels the metrics. Default: metadata.name."""
    cache: ModelCache | None = None
    """A claim for each replica that keeps the download and the compiled kernels from pod to pod."""

    rules: ClassVar = (
        _only_for_the_hub("revision", "revision"),
        _only_for_the_hub("tokenSecretRef", "token_secret_ref"),
        _only_for_the_hub("mirror", "mirror"),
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
