# SPDX-License-Identifier: Apache-2.0
"""A regular package, so that one of this name in site-packages cannot shadow it."""
