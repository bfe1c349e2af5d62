# SPDX-License-Identifier: Apache-2.0
"""What a config's `quantization_config` declares, in the spelling of each tool that writes one.

A matrix's tensors decide its format. The config refuses a checkpoint early, gives the formats where there
are no tensors, and settles the little that tensors leave open.
"""

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, get_args

from hostler_api.errors import HostlerError
from hostler_api.models.activation_config import (
    compressed_tensors_activations,
    fp8_activations,
    quark_activations,
)
from hostler_api.models.module_patterns import ModulePatterns
from hostler_api.models.quantization import (
    BLOCK_FP8,
    INTEGER_BITS,
    MXFP4,
    MXFP8,
    NVFP4,
    ROW_FP8,
    Quantization,
    unsupported_quantization,
)
from hostler_api.models.rank_slices import read_rank_slices
from hostler_kernels.formats.activation_scheme import PER_GROUP, PER_TENSOR, PER_TOKEN
from hostler_kernels.formats.groups import MIN_GROUP_SIZE, Groups
from hostler_kernels.formats.weight_layout import Codebook

Settings = Mapping[str, Any]
_MAX_RULES = 64
_MAX_GROUP_SIZE = 2**20


class Rule(NamedTuple):
    modules: ModulePatterns
    quantization: Quantization | None  # None leaves them in 16 bits.


@dataclass(frozen=True)
class Recipe:
    """The format of each module. The first rule that names a module decides, and otherwise the default."""

    default: Quantization | None = None
    rules: tuple[Rule, ...] = ()
    zeros_less_one: bool = True  # GPTQ's first version stores them so, which no tensor shows.
    symmetric: bool = False  # A GPTQ config says that zero is the middle code.

    @functools.cached_property
    def _found(self) -> dict[str, Quantization | None]:
        return {}

    @property
    def formats(self) -> list[Quantization]:
        return [each for each in (self.default, *(rule.quantization for rule in self.rules)) if each]

    @property
    def main(self) -> Quantization | None:
        return next(iter(self.formats), None)

    @property
    def act_order(self) -> bool:
        return any(each.groups and each.groups.act_order for each in self.formats)

    def renamed(self, canonical_name: Callable[[str], str]) -> Self:
        rules = (rule._replace(modules=rule.modules.renamed(canonical_name)) for rule in self.rules)
        return replace(self, rules=tuple(rules))

    def format_of(self, module: str) -> Quantization | None:
        if module not in self._found:
            named = (rule.quantization for rule in self.rules if rule.modules.matches(module))
            self._found[module] = next(named, self.default)
        return self._found[module]


def declared_quantization(config: Mapping[str, Any]) -> Quantization | None:
    """Returns the checkpoint's main format."""
    return read_recipe(config).main


def read_recipe(config: Mapping[str, Any]) -> Recipe:
    """Raises `HostlerError`, with the key and the value that the engine cannot serve."""
    # This comes first, since such a checkpoint's quantization_config claims another format.
    if slices := read_rank_slices(config):
        return Recipe(Quantization("exl3", slices.default_bits, "mcg", slices))
    settings = _setting(config, "quantization_config", "compression_config")
    if not settings:
        return Recipe()
    if not isinstance(settings, dict):
        raise unsupported_quantization(
            f"The checkpoint is quantized with a malformed config, {settings!r:.100}"
        )
    method = str(settings.get("quant_method", "modelopt")).lower()
    if method not in _METHODS:
        raise unsupported_quantization(f"The checkpoint is quantized with {method[:100]}")
    try:
        for key in _ROTATION_KEYS:
            if settings.get(key):
                raise _RefusedError(key, settings[key])
        recipe = _METHODS[method](settings)
        if len(recipe.rules) > _MAX_RULES:
            raise _RefusedError("the number of rules", len(recipe.rules))
    except _RefusedError as error:
        raise error.under(method) from None
    skipped = [entry for key in _SKIP_KEYS if isinstance(settings.get(key), list) for entry in settings[key]]
    rules = (Rule(ModulePatterns.of(skipped), None), *recipe.rules) if skipped else recipe.rules
    if _setting(config, "dtype", "torch_dtype") == "bfloat16":
        return replace(recipe, rules=rules)
    # Scales have the model's type.
    rules = tuple(rule._replace(quantization=_with_wide_scales(rule.quantization)) for rule in rules)
    return replace(recipe, default=_with_wide_scales(recipe.default), rules=rules)


class _RefusedError(Exception):
    def __init__(self, key: str, value: object) -> None:
        super().__init__(f"{key} {value!r:.100}")

    def under(self, method: str) -> HostlerError:
        return unsupported_quantization(f"The checkpoint is quantized with {method} and {self}")


def _setting(config: Mapping[str, Any], *keys: str) -> Any:
    """A multimodal config may have it for the whole, or for its text model."""
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, Mapping))
    return next((part[key] for part in parts for key in keys if part.get(key)), None)


def _one_of(settings: Settings, key: str, allowed: tuple[Any, ...], default: object = None) -> Any:
    value = default if settings.get(key) is None else settings[key]
    if (known := value.lower() if isinstance(value, str) else value) not in allowed:
        raise _RefusedError(key, value)
    return known


def _section(settings: Settings, key: str) -> dict[str, Any]:
    if not isinstance(section := settings.get(key) or {}, dict):
        raise _RefusedError(f"{key!s:.100}", section)
    return section


def _with_wide_scales(quantization: Quantization | None) -> Quantization | None:
    if quantization is None or quantization.groups is None:
        return quantization
    return replace(quantization, groups=replace(quantization.groups, compact=False))


def _integers(
    bits: float, group_size: object, *, compact: bool = False, act_order: bool = False
) -> Quantization:
    if group_size in (None, -1):
        return Quantization("int", bits, groups=Groups())
    if not isinstance(group_size, int) or group_size % MIN_GROUP_SIZE or not 0 < group_size < _MAX_GROUP_SIZE:
        raise _RefusedError("group_size", group_size)
    groups = Groups.of(group_size, only_bfloat16_scales=compact, act_order=act_order)
    return Quantization("int", bits, groups=groups, group_size=group_size)


def _exl3(settings: Settings) -> Recipe:
    bits = settings.get("bits")
    codebook = settings.get("codebook", "3inst")
    if codebook not in get_args(Codebook):
        raise _RefusedError("the codebook", codebook)
    if not isinstance(bits, int | float) or not 1 <= bits <= 8:
        raise unsupported_quantization(f"The checkpoint is quantized with exl3 at {bits!r:.100} bits")
    return Recipe(Quantization("exl3", bits, codebook))


def _fp8(settings: Settings) -> Recipe:
    _one_of(settings, "fmt", ("e4m3",), "e4m3")
    _one_of(settings, "weight_scale_semantics", (None,))  # GPTQModel's scales divide.
    block = _one_of(settings, "weight_block_size", (None, [128, 128], [1, 32]))
    if block == [1, 32]:
        return Recipe(MXFP8)
    activations = fp8_activations(settings, has_blocks=block is not None)
    return Recipe((ROW_FP8 if block is None else BLOCK_FP8).with_activations(activations))


def _quark(settings: Settings) -> Recipe:
    everywhere = _section(settings, "global_quant_config")
    weights = _section(everywhere, "weight")
    _one_of(weights, "dtype", ("fp8_e4m3",))
    _one_of(weights, "qscheme", ("per_tensor", "per_channel"))
    return Recipe(ROW_FP8.with_activations(quark_activations(everywhere.get("input_tensors"))))


def _awq(settings: Settings) -> Recipe:
    for key in ("version", "checkpoint_format", "format"):
        _one_of(settings, key, ("gemm",), "gemm")
    return Recipe(_integers(_one_of(settings, "bits", (4,), 4), settings.get("group_size", 128)))


def _gptq(settings: Settings) -> Recipe:
    versions = [
        _one_of(settings, key, ("gptq", "gptq_v2"), "gptq") for key in ("checkpoint_format", "format")
    ]
    _one_of(settings, "pack_dtype", ("int32",), "int32")
    _one_of(settings, "is_marlin_format", (False,), False)

    def format_of(own: Settings) -> Quantization:
        # Static groups are solved in another order, and stored in the inputs' own.
        act_order = bool(own.get("desc_act")) and not own.get("static_groups")
        return _integers(_one_of(own, "bits", INTEGER_BITS), own.get("group_size", 128), act_order=act_order)

    base = dict(settings)
    overrides = _section(settings, "dynamic")
    formats: dict[str, Quantization | None] = {}
    for regex in overrides:
        own = None if regex.startswith("-:") else format_of(ChainMap(_section(overrides, regex), base))
        formats["re:" + regex.removeprefix("-:").removeprefix("+:")] = own
    return Recipe(
        format_of(settings),
        _rules(formats),
        zeros_less_one="gptq_v2" not in versions,
        symmetric=bool(settings.get("sym", True)),
    )


def _auto_round(settings: Settings) -> Recipe:
    """It packs as AWQ or as GPTQ does. Only under AutoGPTQ's name are the zero points less one."""
    packings = ("auto_round", "auto_round:auto_gptq", "auto_round:gptqmodel", "auto_round:auto_awq")
    packing = _one_of(settings, "packing_format", packings, "auto_round:auto_gptq")

    def format_of(own: Settings) -> Quantization | None:
        if (bits := _one_of(own, "bits", (*INTEGER_BITS, 16, 32))) >= 16:
            return None
        _one_of(own, "data_type", ("int",), "int")
        return _integers(bits, own.get("group_size", 128))

    base = dict(settings)
    overrides = _section(settings, "extra_config")
    formats = {module: format_of(ChainMap(_section(overrides, module), base)) for module in overrides}
    return Recipe(format_of(settings), _rules(formats), zeros_less_one=packing.endswith("auto_gptq"))


def _rules(formats: Mapping[str, Quantization | None]) -> tuple[Rule, ...]:
    """Returns a rule for each format, from the format of each pattern."""
    patterns: dict[Quantization | None, list[str]] = {}
    for pattern, own in formats.items():
        patterns.setdefault(own, []).append(pattern)
    return tuple(Rule(ModulePatterns.of(entries), own) for own, entries in patterns.items())


_MODELOPT_ALGORITHMS = {
    "fp8": ROW_FP8.with_activations(PER_TENSOR),
    "fp8_per_channel_per_token": ROW_FP8.with_activations(PER_TOKEN),
    "fp8_pb_wo": BLOCK_FP8,
    "fp8_block_scales": BLOCK_FP8.with_activations(PER_GROUP),
    "mxfp8": MXFP8,
    "nvfp4": NVFP4,
    "w4a16_nvfp4": NVFP4,
    "w4a8_nvfp4_fp8": NVFP4.with_activations(PER_TENSOR),
    "mxfp4": MXFP4,
    "w4a16_mxfp4": MXFP4,
    "w4a8_mxfp4_fp8": MXFP4.with_activations(PER_TENSOR),
    "w8a16": _integers(8, None),
}


def _modelopt(settings: Settings) -> Recipe:
    def format_of(own: Settings) -> Quantization:
        return _MODELOPT_ALGORITHMS[_one_of(own, "quant_algo", tuple(_MODELOPT_ALGORITHMS))]

    settings = _section(settings, "quantization") or settings
    if not settings.get("quant_algo") and (
        settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    ):
        return Recipe()
    if settings.get("quant_algo") != "MIXED_PRECISION":
        return Recipe(format_of(settings))
    layers = _section(settings, "quantized_layers")
    rules = _rules({module: format_of(_section(layers, module)) for module in layers})
    return Recipe(None if rules else NVFP4, rules)


_PACKED_FLOATS = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4, "mxfp8-quantized": MXFP8}
_CONTAINERS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)
_FLOAT_GROUPS = {(4, 16): NVFP4, (4, 32): MXFP4, (8, 32): MXFP8}  # By bits and group size.


def _compressed_tensors(settings: Settings) -> Recipe:
    _one_of(_section(settings, "sparsity_config"), "format", ("dense",), "dense")
    container = _one_of(settings, "format", (*_CONTAINERS, *_PACKED_FLOATS), "dense")
    groups = _section(settings, "config_groups")
    default = _PACKED_FLOATS.get(container) if not groups else None
    rules = []
    for name in groups:
        group = _section(groups, name)
        if weights := _section(group, "weights"):
            _one_of(group, "format", (None, *_CONTAINERS, *_PACKED_FLOATS))
            own = _compressed_weights(weights, "float" if container == "float-quantized" else "int")
            own = own.with_activations(compressed_tensors_activations(group.get("input_activations")))
            targets = group.get("targets")
            targets = targets if isinstance(targets, list) else ["Linear"]
            default = own if "Linear" in targets else default
            if named := [target for target in targets if target != "Linear"]:
                rules.append(Rule(ModulePatterns.of(named), own))
    return Recipe(default, tuple(rules))


def _compressed_weights(weights: Settings, default_type: str) -> Quantization:
    group_size = weights.get("group_size")
    implied = "tensor" if group_size is None else "channel" if group_size == -1 else "group"
    by_row = ("tensor", "channel")
    if _one_of(weights, "type", ("int", "float"), default_type) == "int":
        strategy = _one_of(weights, "strategy", (*by_row, "group"), implied)
        return _integers(
            _one_of(weights, "num_bits", INTEGER_BITS, 8),
            None if strategy in by_row else group_size,
            compact=bool(weights.get("symmetric", True)),
            act_order=weights.get("actorder") in ("group", "dynamic", True),
        )
    _one_of(weights, "symmetric", (True,), True)
    bits = _one_of(weights, "num_bits", (4, 8), 8)
    strategies = ("group", "tensor_group", *((*by_row, "block") if bits == 8 else ()))
    strategy = _one_of(weights, "strategy", strategies, implied)
    if strategy in by_row:
        return ROW_FP8
    if strategy == "block":
        _one_of(weights, "block_structure", ([128, 128], "128x128"))
        return BLOCK_FP8
    sizes = tuple(size for own_bits, size in _FLOAT_GROUPS if own_bits == bits)
    return _FLOAT_GROUPS[bits, _one_of(weights, "group_size", sizes)]


# The activations would need these rotations too, and a tool may export them under another's method.
_ROTATION_KEYS = ("transform_config", "rotation_config", "rotation")
_SKIP_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
_METHODS: dict[str, Callable[[Settings], Recipe]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "exl3": _exl3,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "modelopt_fp8": _modelopt,
    "modelopt_mixed": _modelopt,
    "mxfp4": lambda _: Recipe(MXFP4),
    "mxfp8": lambda _: Recipe(MXFP8),
    "quark": _quark,
}
