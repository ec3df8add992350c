"""Fused operators for scientific models: a particle filter and the outer-product mean."""

from scifuse import smc
from scifuse._patch import PatchReport, patch, unpatch
from scifuse.opm import OpmWeights, outer_product_mean

__version__ = "0.1.0"
__all__ = ["OpmWeights", "PatchReport", "outer_product_mean", "patch", "smc", "unpatch"]
