# SPDX-License-Identifier: Apache-2.0
"""The process that owns the device and runs the step loop."""
