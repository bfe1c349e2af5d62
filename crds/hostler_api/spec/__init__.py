# SPDX-License-Identifier: Apache-2.0
"""The parts of an InferenceDeployment's spec that the operator acts on itself."""
