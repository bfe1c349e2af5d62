# SPDX-License-Identifier: Apache-2.0
"""Models as their equations. Formats, routes and ranks stay inside the layers."""
