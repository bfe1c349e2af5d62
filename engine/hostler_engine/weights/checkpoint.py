# SPDX-License-Identifier: Apache-2.0
"""A folder of safetensors files."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hostler_api.errors import HostlerError
from hostler_api.models import Decoder
from hostler_api.models.weight import Weight
from hostler_api.reasons import Reason
from hostler_engine.parallel import ParallelContext
from hostler_engine.weights.parameters import own_slice

_INDEX = "model.safetensors.index.json"
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_FLOATS = ("BF16", "F16", "F32")


class Checkpoint:
    """Opening it checks every file's length and every tensor's shape, before any is read."""

    def __init__(self, folder: Path, model: Decoder) -> None:
        self._homes: dict[str, Path] = {}
        self._digest = xxhash.xxh3_128()
        self._open: tuple[Path, Any] | None = None
        found: dict[str, tuple[str, list[int]]] = {}
        for path in _files(folder):
            file = self._file(path)
            for name in file.keys():  # noqa: SIM118 (not a mapping)
                self._homes[name] = path
                found[name] = file.get_slice(name).get_dtype(), file.get_slice(name).get_shape()
        if model.tied_head and found.keys() >= {_HEAD, _EMBEDDING}:
            # As in `transformers`, a head that differs from the embedding overrules the config.
            if torch.equal(self._tensor(_HEAD), self._tensor(_EMBEDDING)):
                del found[_HEAD]
            else:
                model = replace(model, tied_head=False)
        self.model = model
        shapes = {name: weight.stored.shape for weight in model.weights() for name in _stored_names(weight)}
        for name, shape in shapes.items():
            _check(name, shape, found.get(name))
        if extra := [name for name in found if name not in shapes and not name.endswith(".inv_freq")]:
            raise _corrupt(
                f"config.json has no place for the tensor {extra[0]}, so it does not match the weights"
            )

    def read_into(self, target: Tensor, weight: Weight, parallel: ParallelContext) -> None:
        one_for_each_expert = len(weight.stored.shape) < len(weight.shape)
        for name, part in zip(
            _stored_names(weight), target if one_for_each_expert else [target], strict=True
        ):
            stored = self._tensor(name)
            whole = stored.narrow(weight.row_axis, weight.stored.first_row, weight.shape[weight.row_axis])
            values = own_slice(whole, weight, parallel).contiguous()
            self._digest.update(str(values.dtype).encode())
            self._digest.update(values.view(torch.uint8).numpy().data)
            part.copy_(values)

    def identity(self) -> str:
        return self._digest.hexdigest()

    def _tensor(self, name: str) -> Tensor:
        tensor: Tensor = self._file(self._homes[name]).get_tensor(name)
        return tensor

    def _file(self, path: Path) -> Any:
        """One file is mapped at a time, so that a large checkpoint does not count as resident memory."""
        if not self._open or self._open[0] != path:
            try:
                self._open = path, safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise _corrupt(f"{path.name} is missing, truncated or damaged ({error})") from None
        return self._open[1]


def _files(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists():
        try:
            return sorted(
                {folder / name for name in json.loads((folder / _INDEX).read_bytes())["weight_map"].values()}
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise _corrupt(f"{_INDEX} does not list the weight files") from None
    if files := sorted(folder.glob("model.safetensors")) or sorted(folder.glob("*.safetensors")):
        return files
    raise HostlerError(
        Reason.MODEL_NOT_FOUND,
        "The model has no .safetensors files. Convert its weights to safetensors, "
        "or set engine.loadFormat to Dummy to run on random ones.",
    )


def _stored_names(weight: Weight) -> list[str]:
    name = weight.stored.name
    return [name.format(expert=expert) for expert in range(weight.shape[0])] if "{expert}" in name else [name]


def _check(name: str, shape: tuple[int, ...], found: tuple[str, list[int]] | None) -> None:
    if found is None:
        raise _corrupt(f"The weight files lack the tensor {name}")
    if found[0] not in _FLOATS:
        message = f"The tensor {name} is stored as {found[0]}. Use a checkpoint in {', '.join(_FLOATS)}."
        raise HostlerError(Reason.UNSUPPORTED_MODEL, message)
    if tuple(found[1]) != shape:
        raise _corrupt(f"The tensor {name} has the shape {found[1]}, but config.json implies {list(shape)}")


def _corrupt(cause: str) -> HostlerError:
    return HostlerError(Reason.CORRUPT_WEIGHTS, f"{cause}. Copy or download the model again.")
