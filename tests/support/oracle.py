"""Float64 references and the cases that the tests share. None uses torch's norm."""

import math

import numpy as np
import torch

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ORDERS = [1, 2, 3, 0.5, math.inf]
CHUNK_BYTES = 65536


def dense(tensor):
    tensor = tensor.detach().cpu()
    tensor = tensor.to_dense() if tensor.layout is not torch.strided else tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)


def norm(tensors, p=2):
    values = np.concatenate([dense(t).abs().reshape(-1).numpy() for t in tensors] + [[0.0]])
    peak = values.max()
    if p == math.inf or not 0 < peak < math.inf:
        return float(peak)
    return float(peak * np.sum((values / peak) ** p) ** (1 / p))


def coefficient(total, max_norm):
    return min(max_norm / (total + 1e-6), 1)


def tolerance(p):
    return 0 if p == math.inf else 1e-6 if p in (1, 2) else 1e-5


def assert_norm(result, expected, p=2):
    assert abs(float(result) - expected) <= tolerance(p) * expected, (float(result), expected)


def assert_scaled(after, before, factor, p=2):
    """Each element is within the norm's tolerance, and one rounding, of the float64 product."""
    for new, old in zip(after, before, strict=True):
        info = torch.finfo(new.dtype)
        rtol = max(tolerance(p), 2e-7) + info.eps / 2
        torch.testing.assert_close(
            dense(new), dense(old) * factor, rtol=rtol, atol=info.tiny * info.eps
        )


def same_bits(a, b):
    a, b = (
        t.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format) for t in (a, b)
    )
    return a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def holding(*gradients):
    """Parameters that have exactly these tensors as gradients."""
    parameters = []
    for gradient in gradients:
        blank = torch.zeros((), dtype=gradient.dtype, device=gradient.device)
        parameters.append(torch.nn.Parameter(blank.expand(gradient.shape)))
        parameters[-1].grad = gradient
    return parameters


def copies(tensors):
    return [tensor.detach().clone() for tensor in tensors]


def randn(size, dtype=torch.float32, device="cpu", offset=0):
    """`offset` elements past an aligned address."""
    return torch.randn(size + offset, dtype=torch.float64).to(device, dtype)[offset:]


def worked_example(device="cpu", dtype=torch.float32):
    return [torch.tensor(v, dtype=dtype, device=device) for v in ([3.0, -4.0], [0.0, 12.0])]


def edge_sizes(dtype):
    """One element either side of a vector, a CPU stride, a GPU tile and one and two chunks."""
    edges = [16, 32, 64, 256, 4096, 16384, CHUNK_BYTES, 2 * CHUNK_BYTES]
    return sorted({edge // dtype.itemsize + step for edge in edges for step in (-1, 0, 1)})


def net(dtype=torch.float32):
    """With `loss_of` and SGD at lr 1, a step that is clipped to 1 gives the weights CLIPPED."""
    model = torch.nn.Linear(2, 1, bias=False, dtype=dtype)
    torch.nn.init.zeros_(model.weight)
    return model


def loss_of(model, x=(3.0, 4.0)):
    return model(torch.tensor(x).to(next(model.parameters()).dtype)).sum()


def assert_weights(model, expected):
    found = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    torch.testing.assert_close(found.tolist(), list(map(float, expected)), rtol=1e-6, atol=1e-7)


CLIPPED = [-0.6, -0.8]
