# SPDX-License-Identifier: Apache-2.0
"""`examples/glm52.yaml`, changed only in the model, the sizes, the floors and the device."""

import json
import shutil

import yaml

from tests.support import exl3
from tests.support.chat_models import VOCAB_SIZE, chat_model
from tests.support.deployments import CHECKOUT, merged

PROFILE = yaml.safe_load((CHECKOUT / "examples/glm52.yaml").read_text())


def miniature_model(folder):
    """GLM with a draft layer, and with experts in four slices of EXL3, at K3 and K4."""
    from tests.support.sparse_models import GlmDraft, randomized, save

    model = chat_model(folder / "model")
    sizes = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 1024, "n_routed_experts": len(exl3.TIERS)}
    sizes |= {"num_hidden_layers": 2, "index_topk_pattern": "FS", "qk_rope_head_dim": 16}
    target = randomized("glm_moe_dsa", **sizes, moe_intermediate_size=128, eos_token_id=1)
    target.lm_head.weight.data[1] *= 8  # Its answers end soon, which keeps the gates short.
    save(target, GlmDraft(target), model)
    shutil.rmtree(model / "draft")
    exl3.rank_sliced(model, folder / "twin")
    config = json.loads((model / "config.json").read_text())
    config["hybrid_tr3_tail"]["moe_layers"] = [1, 2]
    (model / "config.json").write_text(json.dumps(config))
    (model / "tier_bitmap.json").write_text(json.dumps({layer: {"k": exl3.TIERS} for layer in "12"}))
    for path in (folder, model, *model.iterdir()):
        path.chmod(0o755)
    return model


def miniature_manifest(model):
    changes = {
        "model": {"source": f"file://{model}", "revision": None, "cache": {"size": "64Mi"}},
        "engine": {"maxModelLen": 1024, "maxBatchTokens": 256},
        "kvCache": {"blockSize": 16, "blocks": 16, "dram": {"size": "64Mi"}, "nvme": {"size": "64Mi"}},
        "qualification": {"needles": {"tokens": [512]}, "floors": {"arithmetic": 0, "needles": 0}},
    }
    document = merged(PROFILE, {"spec": changes})
    document["spec"]["resources"] = {
        "requests": {"cpu": "10m", "memory": "512Mi"},
        "limits": {"memory": "3Gi"},
    }
    return document
