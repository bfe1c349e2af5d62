# SPDX-License-Identifier: Apache-2.0
"""Pure builders: a spec goes in, Kubernetes objects come out."""
