# SPDX-License-Identifier: Apache-2.0
"""A vLLM image has no hostler_api, so in a pod this file is a copy of the module that it names."""

from hostler_api.api_keys import MISSING_KEY, Caller, Keys

__all__ = ["MISSING_KEY", "Caller", "Keys"]
