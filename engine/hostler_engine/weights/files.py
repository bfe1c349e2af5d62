# SPDX-License-Identifier: Apache-2.0
"""A folder of safetensors files, checked against its index and its checksums."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason
from hostler_engine.weights.index import INDEX, corrupt, read_index
from hostler_engine.weights.manifest import MANIFEST, check_sums

_SAMPLES, _SAMPLE_BYTES = 64, 2**16


class TensorFiles:
    def __init__(
        self, folder: Path, usual_name: Callable[[str], str] = str, checked: slice = slice(None)
    ) -> None:
        """Tensors are known by their usual names. A node's ranks each check the sums of some files."""
        self.dtypes: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._folder = folder
        self._homes: dict[str, str] = {}
        self.stored_names: dict[str, str] = {}
        self._open: tuple[str, Any] | None = None
        index = read_index(folder).weight_map
        for home in sorted(set(index.values())) or self._unindexed():
            file = self._file(home)
            for name in file.keys():  # noqa: SIM118 (not a mapping)
                usual = usual_name(name)
                if usual in self.stored_names or (index and index.get(name) != home):
                    raise corrupt(
                        f"The tensor {name} is in {home}, but is listed or stored elsewhere, or not at all"
                    )
                self._homes[name] = home
                self.stored_names[usual] = name
                self.dtypes[usual] = file.get_slice(name).get_dtype()
                self.shapes[usual] = tuple(file.get_slice(name).get_shape())
        if lost := sorted(index.keys() - self._homes.keys()):
            raise corrupt(f"{index[lost[0]]} lacks the tensor {lost[0]}, which {INDEX} lists")
        examples = {home: name for name, home in self._homes.items()}
        check_sums(folder, dict(list(examples.items())[checked]))

    def tensor(self, name: str) -> Tensor:
        name = self.stored_names[name]
        tensor: Tensor = self._file(self._homes[name]).get_tensor(name)
        return tensor

    def fingerprint(self) -> str:
        """Of every tensor's type and shape, the manifest, and evenly spread samples of each file's bytes."""
        digest = xxhash.xxh3_128(repr((self.dtypes, self.shapes)).encode())
        manifest = [MANIFEST] if (self._folder / MANIFEST).exists() else []
        for home in [*sorted(set(self._homes.values())), *manifest]:
            size = (self._folder / home).stat().st_size
            with (self._folder / home).open("rb") as file:
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    def _file(self, home: str) -> Any:
        """One file is mapped at a time, so that a large checkpoint does not count as resident memory."""
        if not self._open or self._open[0] != home:
            try:
                if not (self._folder / home).is_file():  # opening a pipe would never end
                    raise OSError("no such file")
                self._open = home, safe_open(self._folder / home, "pt")
            except (SafetensorError, OSError) as error:
                raise corrupt(f"{home} is missing, truncated or damaged ({error})") from None
        return self._open[1]

    def _unindexed(self) -> list[str]:
        if paths := list(self._folder.glob("model.safetensors")) or sorted(
            self._folder.glob("*.safetensors")
        ):
            return [path.name for path in paths]
        raise HostlerError(
            Reason.MODEL_NOT_FOUND,
            "The model has no .safetensors files. Convert its weights to safetensors, "
            "or set engine.loadFormat to Dummy to run on random ones.",
        )
