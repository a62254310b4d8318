"""Bringing the singular values of many matrices near 1, by matrix products alone."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tzopt.algorithms.stack import row_norms
from tzopt.model.batches import wide_dtype
from tzopt.torch_internals import cpu_multiplies_bf16

# Each iteration takes a singular value s to a * s + b * s**3 + c * s**5.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
# Amsel et al., "The Polar Express", 2025, arXiv:2505.16932, as nanochat has it for five iterations.
_POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
_CPU_MULTIPLIES_BF16 = cpu_multiplies_bf16()
_LEAST_TO_WIDEN = 2**12  # values in a matrix


def orthogonalized(matrices: Tensor, iterations: int, polar_express: bool) -> Tensor:
    """All in one batch. Each product is rounded to their dtype, as in torch's Muon."""
    (*_, rows, columns), dtype = matrices.shape, matrices.dtype
    is_tall = rows > columns
    x = (matrices.mT if is_tall else matrices).flatten(0, -3)
    norms = matrix_norms(x)
    x = x / (norms * 1.01 + 1e-6 if polar_express else norms.clamp_(min=1e-7))
    # Without instructions for bf16, a CPU is ten times quicker to multiply in fp32 and round.
    if x.is_cpu and not _CPU_MULTIPLIES_BF16 and rows * columns >= _LEAST_TO_WIDEN:
        x = x.to(wide_dtype(x))

    def rounded(product: Tensor) -> Tensor:
        return product.to(dtype).to(product.dtype)

    # A CPU is slower on a batch of one than on its matrix.
    x, add_product = (x[0], torch.addmm) if len(x) == 1 else (x, torch.baddbmm)
    for iteration in range(iterations):
        a, b, c = _POLAR_EXPRESS[iteration] if polar_express else _NEWTON_SCHULZ
        gram = rounded(x @ x.mT)
        factor = rounded(add_product(gram, gram, gram, beta=b, alpha=c))
        if is_tall:  # the same product, but laid out as the weights are
            x = rounded(add_product(x.mT, x.mT, factor.mT, beta=a)).mT
        else:
            x = rounded(add_product(x, factor, x, beta=a))
    return (x.mT if is_tall else x).reshape(matrices.shape)


def with_equal_rows(matrices: Tensor) -> Tensor:
    """MuonEq: each row gets the root mean square of the norms of its matrix's rows."""
    norms = row_norms(matrices.to(wide_dtype(matrices)))
    target = matrix_norms(norms) / math.sqrt(matrices.shape[-2])
    return matrices * (target / norms.clamp_(min=1e-6)).to(matrices.dtype)


def matrix_norms(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True)
    return norms
