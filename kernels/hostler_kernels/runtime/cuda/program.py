# SPDX-License-Identifier: Apache-2.0
"""One specialization of a CUDA kernel: a source file, and the constants that are declared ahead of it."""

import hashlib
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

import torch
from torch import Tensor

SOURCES = Path(__file__).parents[2]
_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat", torch.float32: "float"}
# The C++ type that stands for each format of weights or of a cache, in types.cuh.
FORMAT_TYPES = {
    "plain": "Plain",
    "fp8": "Fp8",
    "fp8-rows": "RowFp8",
    "mxfp8": "MxFp8",
    "nvfp4": "NvFp4",
    "mxfp4": "MxFp4",
}
_INCLUDE = re.compile(r"^#include <(.+)>", re.MULTILINE)

Constant = int | str | torch.dtype  # a string names a C++ type
Argument = Tensor | int | None  # a pointer, a 32-bit integer or a null pointer


@dataclass(frozen=True)
class Program:
    source: str  # a path under SOURCES; the file defines one kernel, which has the file's name
    threads: int
    constants: tuple[tuple[str, Constant], ...]
    shared_bytes: int = 0  # dynamic shared memory, beyond what the source declares
    cluster: int = 1  # the neighbouring thread blocks that run at once; see cluster.cuh

    @classmethod
    def of(cls, source: str, threads: int, shared_bytes: int = 0, **constants: Constant) -> Self:
        return cls(source, threads, tuple(constants.items()), shared_bytes)

    @classmethod
    def pipelined(
        cls,
        source: str,
        *,
        stages: int,
        stage_bytes: int,
        other_bytes: int = 0,
        wgmma: bool = True,
        **constants: Constant,
    ) -> Self:
        """A program that is built on `pipeline.cuh`: three warpgroups, and stages in shared memory."""
        shared_bytes = stages * stage_bytes + other_bytes + 1024  # with room to align the first stage
        return cls.of(
            source, 384, shared_bytes, STAGES=stages, STAGE_VECS=stage_bytes // 16, WGMMA=wgmma, **constants
        )

    @property
    def name(self) -> str:
        return PurePosixPath(self.source).stem

    @property
    def text(self) -> str:
        """The translation unit that the compiler gets."""
        lines = ["#include <runtime/cuda/ptx.cuh>", f"constexpr int THREADS = {self.threads};"]
        for name, value in self.constants:
            if isinstance(value, int):
                lines.append(f"constexpr int {name} = {int(value)};")
            else:
                lines.append(f"using {name} = {value if isinstance(value, str) else _TYPES[value]};")
        return "\n".join([*lines, f"#include <{self.source}>", ""])

    def digest(self, include_path: Sequence[Path] = (SOURCES,)) -> str:
        """A hash of the text and of every file that it includes, so that no other edit compiles it anew."""
        texts = [self.text]
        included = set()
        for text in texts:  # the list grows as includes are found
            for name in _INCLUDE.findall(text):
                paths = [folder / name for folder in include_path if (folder / name).is_file()]
                if paths and name not in included:
                    included.add(name)
                    texts.append(paths[0].read_text())
        return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def float_bits(value: float) -> int:
    """The bits of a float32, since a program's constants are integers."""
    return int.from_bytes(struct.pack("<f", value), "little", signed=True)


def aligned_contiguous(x: Tensor) -> Tensor:
    """Returns `x` or a copy of it that a kernel can load 16 bytes at a time, which a view may not allow."""
    is_ready = x.is_contiguous() and x.data_ptr() % 16 == 0
    return x if is_ready else x.clone(memory_format=torch.contiguous_format)
