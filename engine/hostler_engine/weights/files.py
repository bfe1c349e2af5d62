# SPDX-License-Identifier: Apache-2.0
"""A folder of safetensors files, checked against its index and its checksums."""

import hashlib
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hostler_api.errors import HostlerError
from hostler_api.reasons import Reason

_INDEX, _MANIFEST = "model.safetensors.index.json", "SHA256SUMS"
_SAMPLES, _SAMPLE_BYTES = 64, 2**16


def corrupt(cause: str) -> HostlerError:
    return HostlerError(Reason.CORRUPT_WEIGHTS, f"{cause}. Copy or download the model again.")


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
        index = self._read_index()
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
            raise corrupt(f"{index[lost[0]]} lacks the tensor {lost[0]}, which {_INDEX} lists")
        if (folder / _MANIFEST).exists():
            self._check_sums(checked)

    def tensor(self, name: str) -> Tensor:
        name = self.stored_names[name]
        tensor: Tensor = self._file(self._homes[name]).get_tensor(name)
        return tensor

    def fingerprint(self) -> str:
        """Of every tensor's type and shape, the manifest, and evenly spread samples of each file's bytes."""
        digest = xxhash.xxh3_128(repr((self.dtypes, self.shapes)).encode())
        manifest = [_MANIFEST] if (self._folder / _MANIFEST).exists() else []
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
                self._open = home, safe_open(self._folder / home, "pt")
            except (SafetensorError, OSError) as error:
                raise corrupt(f"{home} is missing, truncated or damaged ({error})") from None
        return self._open[1]

    def _read_index(self) -> dict[str, str]:
        if not (self._folder / _INDEX).exists():
            return {}
        try:
            index: dict[str, str] = json.loads((self._folder / _INDEX).read_bytes())["weight_map"]
            outside = [
                home for home in index.values() if Path(home).is_absolute() or ".." in Path(home).parts
            ]
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise corrupt(f"{_INDEX} does not list the weight files") from None
        if outside:
            raise corrupt(f"{_INDEX} names {outside[0]}, which is outside the model's folder")
        return index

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

    def _check_sums(self, checked: slice) -> None:
        """The manifest is what `sha256sum` prints, and must cover every weight file."""
        text = (self._folder / _MANIFEST).read_text("utf-8-sig", "replace")
        sums = {home: digest.lower() for digest, home in re.findall(r"(?m)^(\w{64}) [ *](?:\./)?(.+)$", text)}
        examples = {home: name for name, home in self._homes.items()}

        def check(home: str) -> None:
            if home not in sums:
                message = f"{_MANIFEST} has no sum for {home}. Write it anew with sha256sum, or remove it."
                raise HostlerError(Reason.CORRUPT_WEIGHTS, message)
            with (self._folder / home).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != sums[home]:
                    raise corrupt(
                        f"{home}, which holds the tensor {examples[home]}, fails its sum in {_MANIFEST}"
                    )

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(check, list(examples)[checked]))
