# SPDX-License-Identifier: Apache-2.0
"""`hostler-engine quantize`: saves what online quantization would make, as a checkpoint."""
