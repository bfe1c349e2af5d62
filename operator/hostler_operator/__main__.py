# SPDX-License-Identifier: Apache-2.0
"""Makes `python -m hostler_operator` the same as `hostler`."""

from hostler_operator.cli import main

main()
