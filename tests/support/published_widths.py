# SPDX-License-Identifier: Apache-2.0
"""The check that four random layers, in bfloat16, stay as close to float32 as `transformers` does.

A family joins it with a row of `FOUR_LAYERS`. A GPU runs it at the published widths, and a CPU in miniature.
"""

import copy
import gc
import json
import random
import statistics
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from benchmarks import published
from hostler_api.engine_settings import Speculation
from hostler_api.models.region import total_bytes
from hostler_api.models.registry import describe
from hostler_engine.quantize.divergence import divergence
from hostler_engine.worker.graphs import GraphShape
from hostler_kernels.runtime.device import find_gpu, limit_allocator
from tests.support.driving import Uncaptured, logits_at_chunk_ends, prefilled_logits, worker_for
from tests.support.models import settle_gemma4
from tests.support.resuming import PLACES, answers_after_hits, prompts_around

_FEW_EXPERTS = {"n_routed_experts": 32}
_BOTH_ATTENTIONS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
# At this width a random head that is tied to the embedding is certain of the token that it has just read.
_OWN_HEAD = {"tie_word_embeddings": False}
_FOUR_KIMI_LAYERS = published.KIMI_LINEAR["linear_attn_config"] | {
    "kda_layers": [1, 2, 3],
    "full_attn_layers": [4],
}
# Each row changes a published config so that four layers have every kind of layer, and fit a card twice.
FOUR_LAYERS = {
    "glm": published.GLM | _FEW_EXPERTS | {"num_key_value_heads": 64},
    "qwen": published.QWEN
    | {"model_type": "qwen4_exp_text", "num_experts": 32, "ngram_vocab_size_base": 100_000},
    "deepseek": published.DEEPSEEK | _FEW_EXPERTS,
    "qwen3_5": published.QWEN3_8_27B,
    "qwen3_5_moe": published.QWEN3_6_35B_A3B | {"num_experts": 32},
    "qwen4": published.QWEN4,
    "qwen4_moe": published.QWEN4_MOE | {"num_experts": 32},
    "glm5_next": published.GLM_5_3_FLASH | _FEW_EXPERTS | {"num_key_value_heads": 64},
    "glm4_moe": published.GLM_4_5_AIR | _FEW_EXPERTS,
    "glm4_moe_lite": published.GLM_4_7_FLASH | _FEW_EXPERTS | {"num_key_value_heads": 20},
    "deepseek_v3": published.DEEPSEEK_V3 | _FEW_EXPERTS,
    "deepseek_v32": published.DEEPSEEK_V3_2 | _FEW_EXPERTS,
    "kimi_k2": published.KIMI_K2_6["text_config"] | {"n_routed_experts": 16},
    "kimi_linear": published.KIMI_LINEAR
    | {"num_experts": 32, "num_key_value_heads": 32, "linear_attn_config": _FOUR_KIMI_LAYERS},
    "gpt_oss": published.GPT_OSS_20B,
    "gemma3": published.GEMMA3_27B | _BOTH_ATTENTIONS | _OWN_HEAD,
    "gemma4": published.GEMMA4_31B | _BOTH_ATTENTIONS | _OWN_HEAD,
    "gemma4_moe": published.GEMMA4_26B_A4B | _BOTH_ATTENTIONS | {"num_experts": 32},
    "gemma4_shared_kv": published.GEMMA4_E2B | _BOTH_ATTENTIONS | {"num_kv_shared_layers": 2},
}
_MTP = {"method": "MTP", "depth": 3, "min_depth": 3}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
_SHORT_CHUNK = 5


class Scale(NamedTuple):
    device: str
    tokens: int  # in the text
    grid: int  # the size of a block, and the distance between saved states
    answer: int  # tokens after each prefix hit
    steps: int  # of each kind that a graph holds
    places: tuple[str, ...]  # where the hits come from


ON_A_GPU = Scale("GPU", tokens=4096, grid=128, answer=12, steps=100, places=PLACES)
_MINIATURE = Scale("CPU", tokens=120, grid=16, answer=4, steps=14, places=("device",))
# A row's value for each of these keys is cut down to this.
_NARROW = {
    "vocab_size": 256, "hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32, "num_attention_heads": 8, "num_key_value_heads": 8,
    "num_experts": 12, "n_routed_experts": 32, "num_local_experts": 8, "q_lora_rank": 32, "kv_lora_rank": 32,
    "head_dim": 128, "global_head_dim": 256, "sliding_window": 24, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "ngram_vocab_size_base": 100, "eos_token_id": 1, "o_lora_rank": 16,
}  # fmt: skip


def oracle_of(row):
    """Returns `transformers`' model of a row, on the default device."""
    keys = copy.deepcopy(row) | {"num_hidden_layers": 4, "pad_token_id": None}
    keys.pop("quantization_config", None)
    config = AutoConfig.for_model(**keys)
    kind = AutoModelForCausalLM
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:  # It comes only with a vision tower.
        whole = keys["model_type"].removesuffix("_text")
        config = AutoConfig.for_model(whole, text_config=keys, vision_config=dict(_TOWER))
        kind = AutoModelForImageTextToText
    return kind.from_config(config, dtype=torch.bfloat16, attn_implementation="eager").eval()


def _write_model(row, folder, device):
    torch.manual_seed(0)
    with torch.device(device):
        oracle = oracle_of(row)
    settle_gemma4(oracle)
    for name, table in oracle.state_dict().items():
        if name.endswith("tid2eid"):
            table.copy_(torch.rand(len(table), row["n_routed_experts"]).topk(table.shape[1]).indices)
    oracle.save_pretrained(folder)
    return oracle


def _add_draft_layer(folder, device):
    """Returns whether the family has one. Any weights will do, since drafts must not change the output."""
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
    model = describe(config)
    if not model.mtp:
        return False
    tensors = {}
    for weight in set(model.speculating(Speculation(**_MTP)).weights()) - set(model.weights()):
        for expert in range(weight.stored_count):
            values = 0.02 * torch.randn(weight.stored.shape, device=device) + (weight.role == "norm")
            tensors[weight.stored.name.format(expert=expert)] = values.bfloat16()
    save_file(tensors, folder / "draft.safetensors")
    if (single := folder / "model.safetensors").exists():  # It would overrule the index.
        single.rename(folder / "body.safetensors")
    files = {
        name: path.name
        for path in folder.glob("*.safetensors")
        for name in safe_open(path, "pt").offset_keys()
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return True


def _enough_blocks(folder, scale):
    """Two whole texts fit, and so does every prefix that is to hit, with its recurrent state."""
    model = describe(json.loads((folder / "config.json").read_text()))
    state = total_bytes(model.state_regions(_MTP["depth"], "auto"), 2)
    block = total_bytes(model.page_regions(scale.grid, "auto"), 2)
    return 2 * (scale.tokens // scale.grid + 2) + 32 * (2 + state // block)


@torch.no_grad()
def _predictions(oracle, lasts):
    """For each sequence, the log-probabilities after as many of its last tokens as `lasts` says."""
    made = {}
    for tokens, last in lasts.items():
        inputs = torch.tensor([tokens], device=oracle.device)
        made[tokens] = oracle(inputs, logits_to_keep=last, use_cache=False).logits[0].float().log_softmax(-1)
    if oracle.device.type != "cpu":
        torch.accelerator.empty_cache()
    return made


def _answers_by_place(worker, text, folder, scale):
    """By where the prefix was found, and then by the tokens that the model read."""

    def ask(engine, prompt, salt):
        """A bias makes every draft right for half of the prompts. For the others, they are all wrong."""
        bias = {7: 100} if len(prompt) % 2 else {}
        return engine.generate(prompt, scale.answer, salt=salt, logprobs=20, logit_bias=bias)

    prompts = prompts_around(text, scale.grid)
    found = {}
    for place in scale.places:
        answers = answers_after_hits(worker, text, place, folder, ask, room="1Gi")
        found[place] = {(*prompts[shared], *each.tokens[:-1]): each for shared, each in answers.items()}
    return found


def _drifts(answer, exact, theirs):
    """Ours and theirs for each token: the KL, as estimated from the likeliest tokens, which we report."""
    for position, wanted, other in zip(answer.scored, exact, theirs, strict=True):
        tokens, values = map(list, zip(*position.top, strict=True))
        found = wanted.new_tensor(values), other[tokens]
        yield [float((each - wanted[tokens]).square().mean() / 2) for each in found]


def _stepped_logits(worker, text, scale):
    """Ends the text in short chunks and then in decodes. Returns their positions, and logits for each way.

    A graph pads a step, which can change its routes and so its rounding. "padded" launches that same step
    kernel by kernel, and so tells such rounding from a fault of the graph itself.
    """
    counts = [_SHORT_CHUNK] * scale.steps + [1] * scale.steps
    counts.insert(0, len(text) - sum(counts))
    graphs = worker.steps.graphs
    # A CPU captures nothing, but can pad alike.
    shapes = graphs.shapes or [GraphShape(1, 1, 0, 0), GraphShape(2, 2, 0, 0), GraphShape(128, 0, 2, 0)]
    padded = Uncaptured(worker.model_runner, shapes)
    ways = {"graphs": graphs} if graphs.shapes else {}
    logits = {}
    for way, runner in (ways | {"padded": padded, "eager": Uncaptured(worker.model_runner, [])}).items():
        worker.steps.graphs = runner
        (by_position,) = logits_at_chunk_ends(worker, [text], [counts])
        logits[way] = torch.stack(list(by_position.values())[1:])
    worker.steps.graphs = graphs
    assert {bool(shape.num_prefills) for shape in padded.served} == {False, True}
    return list(by_position)[1:], logits


def _median_kl(exact, logits):
    return divergence(exact, logits.log_softmax(-1))["medianKL"]


def check_four_layers(row, folder, monkeypatch, scale=ON_A_GPU):
    """Prints each median KL beside that of `transformers` in bfloat16, which it may exceed by a half."""
    on_gpu = scale.device == "GPU"
    device = find_gpu().torch_device if on_gpu else "cpu"
    oracle = _write_model(row, folder, device)
    drafters = {"MTP": _MTP} if _add_draft_layer(folder, device) else {}
    text = random.Random(0).choices(range(row["vocab_size"]), k=scale.tokens)
    settings = {
        "device": scale.device,
        "dtype": "bfloat16",
        "max_model_len": scale.tokens + scale.grid,
        "max_batch_tokens": max(128, scale.tokens),
        "max_sequences": 2,
        "kv_cache": {
            "block_size": scale.grid,
            "blocks": _enough_blocks(folder, scale),
            "state_interval": scale.grid,
        },
    }
    runs = {}
    for name, speculation in (drafters | {"plain": None}).items():
        worker = worker_for(folder, speculation=speculation, **settings)
        if on_gpu:
            assert (worker.report.graph_sizes, worker.report.fallbacks) == ([1, 2], {})
            assert [route for route in worker.report.routes if route.route == "reference"] == []
        for place, answers in _answers_by_place(worker, text, folder / name, scale).items():
            runs[f"answers, {name}, {place}"] = answers
        if not speculation:
            prefilled = prefilled_logits(worker, text, monkeypatch)
            positions, stepped = _stepped_logits(worker, text, scale)
        assert worker.watch.kernels == []
        del worker
        gc.collect()  # the oracle needs the room
    if on_gpu:
        limit_allocator(find_gpu(), None)

    lasts = {tokens: scale.answer for answers in runs.values() for tokens in answers}
    lasts[tuple(text)] = scale.tokens
    theirs = _predictions(oracle, lasts)
    exact = _predictions(oracle.float(), lasts)
    figures = {"prefill": [_median_kl(exact[tuple(text)], each) for each in (prefilled, theirs[tuple(text)])]}
    for name, answers in runs.items():
        pairs = [pair for read, each in answers.items() for pair in _drifts(each, exact[read], theirs[read])]
        figures[name] = [statistics.median(side) for side in zip(*pairs, strict=True)]
    for kind, steps in (("short chunks", slice(scale.steps)), ("decodes", slice(scale.steps, None))):
        wanted, bound = (each[tuple(text)][positions[steps]] for each in (exact, theirs))
        for way, logits in stepped.items():
            figures[f"{kind}, {way}"] = [_median_kl(wanted, logits[steps]), _median_kl(wanted, bound)]
        padded, eager = stepped["padded"][steps], stepped["eager"][steps]
        apart = (padded - eager).norm(dim=1) / eager.norm(dim=1)
        print(f"{kind}: padding moves the logits by {apart.median():.2%}, and at most by {apart.max():.2%}")

    for name, (ours, bound) in figures.items():
        print(f"median KL, {name}: transformers {bound:.2e}, ours {ours:.2e}")
    assert all(bound > 1e-9 for _, bound in figures.values()), "the model is too certain to show a fault"
    too_far = [name for name, (ours, bound) in figures.items() if not ours <= 1.5 * bound]
    assert not too_far, f"too far from float32: {too_far}"
    if on_gpu:
        assert torch.equal(stepped["graphs"], stepped["padded"]), "a graph differs from its own kernels"


def check_in_miniature(row, folder, monkeypatch):
    narrow = {key: min(row[key], size) for key, size in _NARROW.items() if row.get(key)}
    if "linear_attn_config" in row:
        narrow["linear_attn_config"] = row["linear_attn_config"] | {"num_heads": 4}
    if "compress_ratios" in row:
        narrow["compress_rate_hca"] = _MINIATURE.grid
    check_four_layers(row | narrow, folder, monkeypatch, _MINIATURE)
