"""The outer-product mean of AlphaFold and its relatives."""

import dataclasses
from typing import Any

from scifuse import _core
from scifuse._adapters import first_tensor
from scifuse._adapters import numpy as numpy_adapter

NAMES = (
    "norm_weight",
    "norm_bias",
    "a_weight",
    "a_bias",
    "b_weight",
    "b_bias",
    "out_weight",
    "out_bias",
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class OpmWeights:
    """The layer's parameters, in the layout of `torch.nn.Linear`. Biases may be None."""

    norm_weight: Any  # [c]
    norm_bias: Any = None  # [c]
    a_weight: Any  # [H, c]
    a_bias: Any = None  # [H]
    b_weight: Any  # [H, c]
    b_bias: Any = None  # [H]
    out_weight: Any  # [c_z, H * H]
    out_bias: Any = None  # [c_z]

    def as_tuple(self) -> tuple[Any, ...]:
        return (
            *(self.norm_weight, self.norm_bias),
            *(self.a_weight, self.a_bias),
            *(self.b_weight, self.b_bias),
            *(self.out_weight, self.out_bias),
        )


def outer_product_mean(
    msa: Any,
    mask: Any,
    weights: OpmWeights,
    *,
    convention: str,
    norm_eps: float = 1e-5,
    count_eps: float = 1e-3,
) -> Any:
    """The pair representation `[..., N, N, c_z]` of an alignment `[..., S, N, c]`.

    Args:
        msa: Has the weights' floating type, unless torch's autocast is on.
        mask: `[..., S, N]`, of any real type, or None. Cells where it is zero are never used.
        weights: The layer's parameters.
        convention: How the sum is normalised and the bias added: "per_residue", "alphafold",
            "boltz", "esmfold" or "rosettafold".
        norm_eps: The layer norm's epsilon.
        count_eps: What the "alphafold" convention adds to each pair's count.

    Returns:
        A torch tensor if any input is one, and otherwise a NumPy array.
    """
    if not isinstance(weights, OpmWeights):
        raise TypeError(f"weights is a {type(weights).__name__}; expected OpmWeights")
    if not isinstance(convention, str):
        raise TypeError(f"convention is {convention!r}; expected a name, such as 'alphafold'")
    parameters = weights.as_tuple()
    if first_tensor((msa, mask, *parameters)) is not None:
        import scifuse.opm._torch as on_torch

        return on_torch.outer_product_mean(msa, mask, parameters, convention, norm_eps, count_eps)

    values = (msa, *parameters)
    arrays = [
        None if value is None else numpy_adapter.as_array(name, value)
        for name, value in zip(("msa", *NAMES), values, strict=True)
    ]
    # Lists and integers take the type of the arrays that have one.
    declared = [
        None if array is None else numpy_adapter.declared_float(value, array)
        for value, array in zip(values, arrays, strict=True)
    ]
    common = next(filter(None, declared), "float64")
    msa, *exported = (
        numpy_adapter.exported(array if own or array is None else numpy_adapter.cast(array, common))
        for array, own in zip(arrays, declared, strict=True)
    )
    if mask is not None:
        mask = numpy_adapter.as_array("mask", mask)
        mask = numpy_adapter.exported(
            numpy_adapter.cast(mask, float) if mask.dtype.kind == "u" else mask
        )
    options = (convention, norm_eps, count_eps, None, False, None, None)
    return numpy_adapter.imported(
        _core.outer_product_mean(numpy_adapter.HOST, msa, mask, tuple(exported), *options)
    )
