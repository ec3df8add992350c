"""The outer-product mean of AlphaFold and its relatives."""

import dataclasses
from typing import Any

from scifuse._adapters import first_jax_array, first_tensor, trees
from scifuse.opm import _numpy
from scifuse.opm._options import KEEP_BYTES, WEIGHTS, allows_int8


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


trees.register(OpmWeights, lambda own: (dict(zip(WEIGHTS, own.as_tuple(), strict=True)), ()))


def outer_product_mean(
    msa: Any,
    mask: Any,
    weights: OpmWeights,
    *,
    convention: str,
    norm_eps: float = 1e-5,
    count_eps: float = 1e-3,
    residual: Any = None,
    inplace: bool = False,
    precision: str = "full",
    keep_bytes: int = KEEP_BYTES,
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
        residual: Added to the result, whose shape it has. Beside 16-bit inputs it may be float32,
            and the result then is too.
        inplace: Writes the sum into `residual`, and returns that. Not for JAX arrays.
        precision: "full", or "int8" to let a GPU sum over a deep 16-bit alignment in 8 bits, which
            has no gradients.
        keep_bytes: The outer product is kept for the backward pass if it takes at most this much
            memory, and is otherwise computed again.

    Returns:
        A torch tensor or a JAX array if any input is one, and otherwise a NumPy array.
    """
    if not isinstance(weights, OpmWeights):
        raise TypeError(f"weights is a {type(weights).__name__}; expected OpmWeights")
    if not isinstance(convention, str):
        raise TypeError(f"convention is {convention!r}; expected a name, such as 'alphafold'")
    values = (msa, mask, *weights.as_tuple(), residual)
    options = (convention, norm_eps, count_eps, allows_int8(precision))
    if first_tensor(values) is not None:
        import scifuse.opm._torch as on_torch

        return on_torch.outer_product_mean(values, options, inplace, keep_bytes)
    if first_jax_array(values) is not None:
        import scifuse.opm._jax as on_jax

        return on_jax.outer_product_mean(values, options, inplace, keep_bytes)
    return _numpy.outer_product_mean(values, options, inplace)
