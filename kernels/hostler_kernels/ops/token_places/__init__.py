# SPDX-License-Identifier: Apache-2.0
"""Where each token of a step stands: in its chunk, and in its group of neighbours."""
