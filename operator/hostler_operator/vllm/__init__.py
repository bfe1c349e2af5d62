# SPDX-License-Identifier: Apache-2.0
"""`runtime: VLLM`: the arguments that a spec comes down to, and the supervisor that runs in its pod."""
