# SPDX-License-Identifier: Apache-2.0
"""Names of Kubernetes objects, and references to them."""

from typing import Annotated

from pydantic import Field

from hostler_api.schema import Schema

DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
DNS_NAME = rf"{DNS_LABEL}(\.{DNS_LABEL})*"
# Folder names with no `.` or `..` among them.
PATH_SEGMENTS = r"(/\.{0,2}[^/.][^/]*)"

LabelName = Annotated[str, Field(pattern=f"^{DNS_LABEL}$", max_length=63)]
ObjectName = Annotated[str, Field(pattern=f"^{DNS_NAME}$", max_length=253)]
AbsolutePath = Annotated[str, Field(pattern=f"^{PATH_SEGMENTS}+/?$", max_length=1024)]
# The API server and pydantic disagree on what \S matches outside ASCII.
HttpUrl = Annotated[str, Field(pattern="^https?://[!-.0-~][!-~]*$", max_length=1024)]
Image = Annotated[str, Field(pattern="^[!-~]+$", max_length=1024)]
_LABEL_WORD = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
LabelValue = Annotated[str, Field(pattern=f"^({_LABEL_WORD})?$", max_length=63)]
LabelKey = Annotated[str, Field(pattern=f"^({DNS_NAME}/)?{_LABEL_WORD}$")]
AnnotationKey = Annotated[str, Field(pattern=f"(?i)^({DNS_NAME}/)?{_LABEL_WORD}$")]


class ObjectReference(Schema):
    """An object in the same namespace."""

    name: ObjectName
    """Its name."""


class KeyReference(ObjectReference):
    """One key of a Secret or ConfigMap in the same namespace."""

    key: str = Field(pattern=r"^[-._a-zA-Z0-9]+$", max_length=253)
    """The key that holds the value."""
