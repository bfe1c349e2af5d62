# SPDX-License-Identifier: Apache-2.0
"""A model's weights, from the tensors that a checkpoint has for them."""

from dataclasses import replace
from pathlib import Path

import torch
import xxhash

from hostler_api.errors import HostlerError
from hostler_api.models import Decoder
from hostler_api.models.weight import Weight
from hostler_api.reasons import Reason
from hostler_engine.weights.files import TensorFiles, corrupt
from hostler_engine.weights.published import PLAIN, UNUSED_LEAVES, BadValuesError, Layout, layout_of
from hostler_kernels.formats import Format, Packed

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


class Checkpoint:
    """Opening it checks that no tensor is missing, extra or of the wrong shape, before any weight is read."""

    def __init__(self, folder: Path, model: Decoder) -> None:
        self._files = TensorFiles(folder)
        self._digest = xxhash.xxh3_128()
        self.model = replace(model, tied_head=False) if model.tied_head and self._has_own_head() else model
        self._layouts: dict[str, Layout] = {}
        self._names: dict[str, list[list[str]]] = {}  # each weight's tensors, for each expert
        for weight in self.model.weights():
            self._find(weight)
        used = {name for weight in self._names.values() for names in weight for name in names} | {_HEAD}
        for name in self._files.dtypes:
            if name not in used and name.rpartition(".")[2] not in UNUSED_LEAVES:
                raise corrupt(f"config.json has no place for the tensor {name}, so it does not match")

    def format_of(self, weight: Weight) -> Format:
        return self._layouts[weight.name].format

    def read(self, weight: Weight, place: torch.device, dtype: torch.dtype) -> Packed:
        matrices = [
            self._read(self._layouts[weight.name], names, place) for names in self._names[weight.name]
        ]
        whole = (
            tuple(map(torch.stack, zip(*matrices, strict=True))) if weight.stored.by_expert else matrices[0]
        )
        rows = weight.shape[weight.row_axis]
        return self.format_of(weight).narrow(whole, weight.row_axis, weight.stored.first_row, rows)

    def identity(self) -> str:
        return self._digest.hexdigest()

    def _has_own_head(self) -> bool:
        """As in `transformers`, a head that differs from the embedding overrules the config."""
        files = self._files
        if layout_of("lm_head", files.dtypes) is not PLAIN:
            return True
        return files.dtypes.keys() >= {_HEAD, _EMBEDDING} and not files.tensor(_HEAD).equal(
            files.tensor(_EMBEDDING)
        )

    def _find(self, weight: Weight) -> None:
        stored = weight.stored
        count = weight.shape[0] if stored.by_expert else 1
        modules = [stored.name.format(expert=expert).rpartition(".")[0] for expert in range(count)]
        layout = (
            layout_of(modules[0], self._files.dtypes) if weight.role in ("projection", "output") else PLAIN
        )
        leaves = ["bias"] if weight.role == "bias" else [leaf.name for leaf in layout.leaves]
        self._layouts[weight.name] = layout
        self._names[weight.name] = [[f"{module}.{leaf}" for leaf in leaves] for module in modules]
        for names in self._names[weight.name]:
            for name, leaf in zip(names, layout.leaves, strict=True):
                self._check(name, leaf.dtypes, leaf.shapes(stored.shape))

    def _check(self, name: str, dtypes: tuple[str, ...], shapes: list[tuple[int, ...]]) -> None:
        if name not in self._files.dtypes:
            raise corrupt(f"The weight files lack the tensor {name}")
        dtype, shape = self._files.dtypes[name], self._files.shapes[name]
        if dtype not in dtypes:
            message = f"The tensor {name} is stored as {dtype}. Use a checkpoint with {', '.join(dtypes)}."
            raise HostlerError(Reason.UNSUPPORTED_MODEL, message)
        if shape not in shapes:
            raise corrupt(
                f"The tensor {name} has the shape {list(shape)}, but config.json implies {list(shapes[0])}"
            )

    def _read(self, layout: Layout, names: list[str], place: torch.device) -> Packed:
        tensors = [self._files.tensor(name) for name in names]
        for name, tensor in zip(names, tensors, strict=True):
            self._digest.update(f"{name} {tensor.dtype}".encode())
            self._digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        try:
            return layout.convert(*(tensor.to(place) for tensor in tensors))
        except BadValuesError as error:
            raise corrupt(f"The tensor {names[error.place]} {error.fault}") from None
