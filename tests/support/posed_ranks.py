# SPDX-License-Identifier: Apache-2.0
"""The accuracy of four layers of one rank of a profile, on the routes of the card that the profile is for.

`transformers` cannot run one rank, so the oracle is that same rank on the references in float32. The routes
may drift from it half as far again as the references do in 16 bits.
"""

import gc
import os
import random
from typing import NamedTuple
from unittest import mock

import torch
import yaml

from benchmarks import in_process
from benchmarks.cases import CASES
from benchmarks.glm_profile import GLM
from hostler_api.cards import POSE_VARIABLE
from hostler_api.logit_candidates import CANDIDATES_ROUTE
from hostler_engine.hardware import posed
from hostler_engine.quantize.divergence import divergence
from hostler_engine.weights.dummy import DummyWeights
from hostler_engine.worker.pdl_screen import PDL_ROUTE
from hostler_kernels.library import ROUTE_NAMES, Library
from tests.support.deployments import CHECKOUT
from tests.support.driving import INTERPRETED_H100, logits_at_chunk_ends
from tests.support.fidelity import interpret_in_16_bits
from tests.support.published_widths import FOUR_LAYERS


class Pose(NamedTuple):
    card: str
    config: dict  # of the model
    example: str  # the manifest that has its settings


_EXL3_LAYERS = GLM["hybrid_tr3_tail"] | {"experts_per_layer": 32, "moe_layers": [2, 4]}
_GLM = GLM | {"n_routed_experts": 32, "first_k_dense_replace": 2, "hybrid_tr3_tail": _EXL3_LAYERS}
_NOT_EXPERTS = ["*embed_tokens", "*.self_attn.*", "*.linear_attn.*", "*.mlp.gate*", "*.mlp.shared_expert*"]
_NVFP4_EXPERTS = CASES["moe-nvfp4"].config["quantization_config"] | {
    "ignore": [*_NOT_EXPERTS, "*hyper_connection*", "*.ple.*", "lm_head"]
}
PROFILES = {
    "glm52": Pose("sm_120", _GLM, "glm52.yaml"),
    "deepseek-v4": Pose("sm_70", FOUR_LAYERS["deepseek"], "deepseek-v4-v100.yaml"),
    "qwen38": Pose(
        "sm_70", FOUR_LAYERS["qwen"] | {"quantization_config": _NVFP4_EXPERTS}, "qwen38-flash-next-v100.yaml"
    ),
}


class Scale(NamedTuple):
    device: str
    prefix: list  # the chunks before those that are compared
    steps: int  # of each kind
    chunk: int  # the tokens in a short chunk


# The prefix is past every indexer's top-k, and a short chunk past the rows of the routes for decode.
ON_A_GPU = Scale("GPU", prefix=[1024, 1024], steps=16, chunk=40)


def settings_of(pose, scale):
    """The profile's, for one stage with a short context, and with no tiers."""
    spec = yaml.safe_load((CHECKOUT / "examples" / pose.example).read_text())["spec"]
    length = -(-(sum(scale.prefix) + scale.steps * (scale.chunk + 1) + 1) // 256) * 256
    # Every logit is compared, so ranks must not exchange only their best.
    kernels = spec["engine"]["kernels"] | {"disable": [CANDIDATES_ROUTE]}
    sizes = {
        "maxModelLen": length,
        "maxBatchTokens": max(128, *scale.prefix),
        "maxSequences": 4,
        "speculation": None,
    }
    cache = {key: value for key, value in spec.get("kvCache", {}).items() if key in ("dtype", "blockSize")}
    return {
        "device": scale.device,
        # Copies of one rank stand in for the others, so under DCP the result would depend on the route.
        "parallelism": spec["parallelism"] | {"pipeline": 1, "decodeContext": 1},
        "engine": {"dtype": "bfloat16"} | spec["engine"] | sizes | {"kernels": kernels},
        "kvCache": cache | {"blocks": length // 4},
    }


def _logits(config, settings, scale, **engine):
    """Returns the rank's report, and its logits at the end of each short chunk and after each decode."""
    worker = in_process.Rank(config, settings | {"engine": settings["engine"] | engine}, 0).worker
    counts = [*scale.prefix, *[scale.chunk] * scale.steps, *[1] * scale.steps]
    own_tokens = range(config["vocab_size"] // settings["parallelism"]["tensor"])
    (by_position,) = logits_at_chunk_ends(
        worker, [random.Random(0).choices(own_tokens, k=sum(counts))], [counts]
    )
    assert worker.watch.kernels == []
    return worker.report, torch.stack(list(by_position.values())[len(scale.prefix) :]).cpu().double()


def check_rank(pose, scale=ON_A_GPU, **engine):
    """It needs a process of its own, since a pose holds for the whole of one."""
    os.environ[POSE_VARIABLE] = pose.card
    config = pose.config | {"num_hidden_layers": 4}
    settings = settings_of(pose, scale)
    settings["engine"] |= engine
    dtype = getattr(torch, settings["engine"]["dtype"])
    without_pdl = {"kernels": settings["engine"]["kernels"] | {"disable": [CANDIDATES_ROUTE, PDL_ROUTE]}}
    read = DummyWeights.read

    def read_in_16_bits(self, weight, device, _, ranges=()):
        return read(self, weight, device, dtype, ranges)

    def run(**engine):
        gc.collect()  # Each needs the room of the one before it.
        with mock.patch.object(DummyWeights, "read", read_in_16_bits):
            return _logits(config, settings, scale, **engine)

    if scale.device == "CPU":
        interpret_in_16_bits()
        in_process.choose_device = lambda _: posed(INTERPRETED_H100)
    report, ours = run()
    assert report.device.endswith(f" as {pose.card}") and not report.fallbacks
    assert [route for route in report.routes if route.route == "reference"] == []
    assert report.graph_sizes or scale.device == "CPU"
    print(report.device, "ran", ", ".join(sorted({route.route for route in report.routes})))
    # There are more routes than engine.kernels.disable may name.
    with mock.patch("hostler_engine.worker.build.Library", lambda *_, **__: Library(disabled=ROUTE_NAMES)):
        _, theirs = run(**without_pdl)
        _, exact = run(**without_pdl, dtype="float32")
    for kind, steps in (("short chunks", slice(scale.steps)), ("decodes", slice(scale.steps, None))):
        wanted = exact[steps].log_softmax(-1)
        drift, bound = (
            divergence(wanted, each[steps].log_softmax(-1))["medianKL"] for each in (ours, theirs)
        )
        print(f"median KL, {kind}: the references {bound:.2e}, the routes {drift:.2e}")
        assert drift <= 1.5 * bound, f"the {kind} are too far from float32"
