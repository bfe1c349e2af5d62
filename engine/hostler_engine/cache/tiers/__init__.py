# SPDX-License-Identifier: Apache-2.0
"""The DRAM and NVMe tiers. Worker threads move opaque bytes; the step loop only reads their indexes."""
