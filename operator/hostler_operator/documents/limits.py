# SPDX-License-Identifier: Apache-2.0
"""One operator serves every namespace, so no document may take much of its memory or time."""

MAX_BYTES = 16 * 2**20
MAX_VALUES = 1_000_000
"""Keys count too. Parsed, a value takes some 70 bytes, however short its text is."""
MAX_DEPTH = 64

TOO_LARGE = f"it is larger than {MAX_BYTES // 2**20} MiB"
TOO_MANY = f"it holds more than {MAX_VALUES:,} values"
TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
