# SPDX-License-Identifier: Apache-2.0
"""The Helm chart, as packaged in the wheel or as it lies in a checkout."""

import json
from pathlib import Path


def chart_folder() -> Path:
    package = Path(__file__).resolve().parent
    packaged = package / "chart"
    return packaged if packaged.is_dir() else package.parents[1] / "charts/hostler"


def value_names() -> set[str]:
    """The keys at the top of a values file."""
    return set(json.loads((chart_folder() / "values.schema.json").read_bytes())["properties"])
