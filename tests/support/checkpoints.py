# SPDX-License-Identifier: Apache-2.0
"""Checkpoints to qualify, whole and damaged: SmolLM2, and tiny ones."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hack.testcluster import layout
from hostler_operator.qualify.gates.texts import PASSAGES
from tests.support.chat_models import chat_model
from tests.support.models import tiny_model


def scramble_one_layer(weights):
    """Shuffles the 16-bit numbers of each tensor of the middle layer."""
    with weights.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(start - 8))
    numbers = np.memmap(weights, dtype=np.uint16, mode="r+", offset=start)
    middle = json.loads(weights.with_name("config.json").read_text())["num_hidden_layers"] // 2
    for name, tensor in header.items():
        if f".layers.{middle}." in name:
            first, last = (offset // 2 for offset in tensor["data_offsets"])
            numbers[first:last] = np.random.default_rng(0).permutation(numbers[first:last])
    numbers.flush()


@contextmanager
def on_every_node():
    """A folder that pods can read."""
    with tempfile.TemporaryDirectory(dir=layout.HOME, ignore_cleanup_errors=True) as scratch:
        Path(scratch).chmod(0o755)
        yield Path(scratch)


@contextmanager
def good_and_scrambled(source):
    with on_every_node() as scratch:
        folders = {name: shutil.copytree(source, scratch / name) for name in ("good", "scrambled")}
        for folder in folders.values():
            (folder / "model.safetensors").chmod(0o644)
        scramble_one_layer(folders["scrambled"] / "model.safetensors")
        yield folders


def _shorten_answers(model):
    model.lm_head.weight.data[1] *= 8


def tiny_chat_model(folder, adjust=_shorten_answers, **config):
    """By default, random weights whose answers end soon, which keeps the gates short."""
    tiny_model("llama", chat_model(folder), adjust, vocab_size=512, eos_token_id=1, **config)
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    return folder


def trained_chat_model(folder):
    """A tiny model that has begun to learn the `bitsPerByte` gate's passages, so that damage shows there.

    It still needs `ceilings.bitsPerByte`, since it knows no English.
    """
    import torch
    from tokenizers import Tokenizer

    def train(model):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        passages = [torch.tensor([tokenizer.encode(text).ids]) for text in PASSAGES]
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for tokens in passages * 6:
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        model.bfloat16()

    return tiny_chat_model(folder, train)
