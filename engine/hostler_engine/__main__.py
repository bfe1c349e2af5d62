# SPDX-License-Identifier: Apache-2.0
from hostler_engine.cli import main

main()
