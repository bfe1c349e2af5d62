# SPDX-License-Identifier: Apache-2.0
"""What the operator and the engine agree on. Nothing here imports torch or a Kubernetes client."""
