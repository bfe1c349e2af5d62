# SPDX-License-Identifier: Apache-2.0
"""`hostler serve`: one engine on this machine, from the same manifest that a cluster takes."""
