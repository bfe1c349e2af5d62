# SPDX-License-Identifier: Apache-2.0
"""Whether the engine can load tensors of these names, types and shapes. It checks their values itself."""

from collections.abc import Iterator, Mapping

from hostler_api.checkpoints.integer_layouts import integer_layout
from hostler_api.checkpoints.layouts import (
    FLOATS,
    FP8_TABLE,
    Shape,
    stored_layout,
    transposed,
)
from hostler_api.checkpoints.spare_tensors import check_no_trellis_tables, is_placeholder_bias, is_unused
from hostler_api.errors import HostlerError
from hostler_api.fit import StoredTensor
from hostler_api.models.quantization_config import Recipe
from hostler_api.models.spec import ModelSpec
from hostler_api.models.weight import Weight
from hostler_api.reasons import Reason
from hostler_kernels.formats.weight_layout import exl3_tensors

_EXL3_SUFFIXES = ("suh", "svh", "su", "sv", "mcg", "mul1")


def check_tensors(model: ModelSpec, stored: Mapping[str, StoredTensor]) -> None:
    """`stored` is as `read_tensors` gives it. Raises `HostlerError`, which names a tensor at fault."""
    tensors = {model.canonical_name(name): tensor for name, tensor in stored.items()}
    check_no_trellis_tables(name for name in tensors if not name.startswith(model.skipped_prefixes))
    model = model.as_stored(tensors)
    model.check_draft_weights(tensors)
    used = {name for weight in model.weights() for name in _checked_names(weight, tensors, model.recipe)}
    for name in tensors.keys() - used:
        # A head may overrule a config that ties it, and experts may share the scales of one side.
        is_optional = name.startswith(("lm_head.", *model.skipped_prefixes)) or ".shared_h." in name
        if not (is_optional or is_unused(name) or is_placeholder_bias(name, tensors)):
            raise _unsupported(f"config.json has no place for the tensor {name[:200]}")


def _checked_names(weight: Weight, tensors: Mapping[str, StoredTensor], recipe: Recipe) -> Iterator[str]:
    """Checks a weight's tensors, and yields the names that it accounts for."""
    if not weight.is_matrix and weight.held_as != "host-fp8":
        dtypes = ("I64", "I32") if weight.role == "integers" else FLOATS
        # EXL3 pads a bias with its matrix.
        is_padded = f"{weight.stored.modules()[0]}.trellis" in tensors
        name = weight.stored.name.format(expert=0)
        yield _checked(name, weight, tensors, dtypes, [] if is_padded else [weight.stored.shape])
        return
    if weight.stored.is_transposed:
        yield _checked(weight.stored.name, weight, tensors, FLOATS, [transposed(weight.stored.shape)])
        return
    for module in weight.stored.modules():
        if weight.stored.slices or f"{module}.trellis" in tensors:
            yield _checked_trellis(module, weight, tensors)
            yield from (f"{module}.{suffix}" for suffix in _EXL3_SUFFIXES)
            continue
        shape = weight.stored.shape
        integers = integer_layout(module, shape, tensors.get, recipe.format_of(module))
        layout = integers.tensors if integers else stored_layout(module, shape, tensors.get)
        for tensor in FP8_TABLE if weight.held_as == "host-fp8" else layout:
            name = f"{module}.{tensor.suffix}"
            yield _checked(name, weight, tensors, tensor.dtypes, tensor.shapes(shape))


def _checked_trellis(module: str, weight: Weight, tensors: Mapping[str, StoredTensor]) -> str:
    """A trellis has tiles of 16 by 16, in a matrix that is padded to 128. Its last axis gives the bits."""
    name = f"{module}.trellis"
    shape = weight.shard_shape(weight.stored.slices) if weight.stored.slices else weight.stored.shape
    trellis, *_ = exl3_tensors(half_bits=2, outputs=shape[-2], inputs=shape[-1])
    tile_words = tensors[name].shape[-1:] if name in tensors else ()
    return _checked(name, weight, tensors, ("I16",), [(*trellis.shape[:2], *tile_words)])


def _checked(
    name: str,
    weight: Weight,
    tensors: Mapping[str, StoredTensor],
    dtypes: tuple[str, ...],
    shapes: list[Shape],
) -> str:
    """Checks one tensor, and returns its name. With no `shapes`, any shape will do."""
    if (tensor := tensors.get(name)) is None:
        module = name.rpartition(".")[0]
        others = sorted(other.rpartition(".")[2] for other in tensors if other.startswith(f"{module}."))
        if others and name.endswith((".weight", ".trellis")):
            raise _unsupported(f"{module} is stored as {', '.join(others)[:200]}, which is no known layout")
        raise _corrupt(f"The weight files lack the tensor {name}")
    if tensor.dtype not in dtypes:
        raise _unsupported(f"The tensor {name} is stored as {tensor.dtype}, and not as {', '.join(dtypes)}")
    if shapes and tensor.shape not in shapes:
        implied = list(shapes[0])
        raise _corrupt(
            f"The tensor {name} has the shape {list(tensor.shape)}, but config.json implies {implied}"
        )
    if tensor.copies != weight.stored_count:
        counts = f"{tensor.copies} tensors like {name}, but config.json implies {weight.stored_count}"
        raise _corrupt(f"The weight files have {counts}")
    return name


def _corrupt(cause: str) -> HostlerError:
    return HostlerError(Reason.CORRUPT_WEIGHTS, f"{cause}. Use another model or revision.")


def _unsupported(cause: str) -> HostlerError:
    return HostlerError(Reason.UNSUPPORTED_MODEL, f"{cause}. Use a checkpoint in a supported format.")
