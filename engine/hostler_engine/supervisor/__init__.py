# SPDX-License-Identifier: Apache-2.0
"""The container's first process: it fetches the model, hosts the HTTP server and keeps a core alive."""
