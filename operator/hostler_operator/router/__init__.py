# SPDX-License-Identifier: Apache-2.0
"""`hostler route`: what a router pod runs."""
