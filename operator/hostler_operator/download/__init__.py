# SPDX-License-Identifier: Apache-2.0
"""`hostler download`: what a Job runs to fill a model cache."""
