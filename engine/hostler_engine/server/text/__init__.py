# SPDX-License-Identifier: Apache-2.0
"""Between text and tokens."""
