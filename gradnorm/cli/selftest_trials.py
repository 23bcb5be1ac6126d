"""The self-test's trial of each kernel. Each returns its largest relative error against float64."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from .. import Clipper, clip_grad_value_, get_total_norm
from ..backends import chosen_backend, torch_ops
from ..backends.structs import PackArguments, UnpackArguments
from ..distributed import wire as wires
from ..optim import AdamW
from ..stages.fingerprint import fingerprints
from ..stages.follow import follow
from ..stages.gather import place_on

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_SIZES = 1, 37, 70_001  # the last is more than one chunk in every dtype


def _tensors(device: torch.device, dtypes: Iterable[torch.dtype] = _DTYPES) -> list[Tensor]:
    """Return random tensors of every size and dtype, both aligned and not."""
    shapes = [(size, offset) for size in _SIZES for offset in (0, 1)]
    return [torch.randn(n + at).to(device, dtype)[at:] for dtype in dtypes for n, at in shapes]


def _parameters(gradients: list[Tensor]) -> list[Tensor]:
    parameters: list[Tensor] = [nn.Parameter(torch.randn_like(each)) for each in gradients]
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient
    return parameters


def _exact(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def _error(*pairs: tuple[Iterable[Tensor], Tensor]) -> float:
    """Each pair is some tensors and the values that they should have. A NaN stays a NaN."""
    gaps = [(_exact(found) - wanted).abs().max() / wanted.abs().max() for found, wanted in pairs]
    return torch.stack(gaps).max().item()


def _coefficient(gradients: Tensor) -> Tensor:
    return (1 / (gradients.norm() + 1e-6)).clamp(max=1)


def norms(device: torch.device) -> float:
    tensors = _tensors(device)
    return _error(*(([get_total_norm(tensors, p)], _exact(tensors).norm(p)) for p in (2, math.inf)))


def clamp(device: torch.device) -> float:
    gradients = _tensors(device)
    wanted = _exact(gradients).clamp(-0.5, 0.5)
    clip_grad_value_(_parameters(gradients), 0.5)
    return _error((gradients, wanted))


def clipper_with_a_skip(device: torch.device) -> float:
    gradients = _tensors(device, [torch.float32])
    clipper, before = Clipper(_parameters(gradients), 1.0), _exact(gradients)
    kept, gradients[-1][-1] = gradients[-1][-1].item(), math.nan
    spoilt = clipper.clip_()
    gradients[-1][-1] = kept  # the skip must have left all the others alone
    sound = clipper.clip_()
    if not spoilt.skipped or sound.skipped or spoilt.nonfinite() != [str(len(gradients) - 1)]:
        return math.inf
    return _error(([sound.total_norm], before.norm()), (gradients, before * _coefficient(before)))


def statistics(device: torch.device) -> float:
    gradients = [gradient.relu_() for gradient in _tensors(device)]
    values = [_exact([gradient]) for gradient in gradients]
    report = Clipper(_parameters(gradients), math.inf, statistics=True).clip_()
    found = [(each.max_abs, each.zeros, each.nonfinite) for each in report.statistics().values()]
    if found != [(each.max().item(), int((each == 0).sum()), 0) for each in values]:
        return math.inf
    return _error(([report.total_norm], torch.cat(values).norm()))


def _captured(step: Callable[[], object]) -> Callable[[], object]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def adamw(device: torch.device, *, in_graph: bool = False) -> float:
    """Take four clipped steps in fp32, of which the third has a NaN and must change nothing."""
    lr, (beta1, beta2), eps, decay = 0.1, (0.9, 0.99), 1e-3, 0.1
    gradients = _tensors(device, [torch.float32])
    parameters = _parameters(gradients)
    optimizer = AdamW(parameters, lr, (beta1, beta2), eps, decay)
    clipper = Clipper(parameters, 1.0)  # it must outlive the graph, which uses its memory
    step: Callable[[], object] = partial(clipper.step, optimizer)
    weights = _exact(parameters)
    mean, square = torch.zeros_like(weights), torch.zeros_like(weights)
    for count in 1, 2, None, 3:
        if in_graph and count == 2:
            step = _captured(step)
        for gradient in gradients:
            gradient.normal_()
        if count is None:
            gradients[0].fill_(math.nan)
        else:
            clipped = _exact(gradients) * _coefficient(_exact(gradients))
            mean, square = mean.lerp(clipped, 1 - beta1), square.lerp(clipped**2, 1 - beta2)
            direction = mean / (1 - beta1**count) / ((square / (1 - beta2**count)).sqrt() + eps)
            weights = weights * (1 - lr * decay) - lr * direction
        step()
    return _error(
        (parameters, weights), ([optimizer.state[p]["exp_avg"] for p in parameters], mean)
    )


def fingerprint(device: torch.device) -> float:
    tensors = _tensors(device)
    wanted = [torch_ops.fingerprint(tensor.cpu().clone()).item() for tensor in tensors]
    found = fingerprints(tensors, chosen_backend(None)).tolist()
    return 0.0 if found == wanted else math.inf


def masters(device: torch.device) -> float:
    """Masters take the weights that were written, and keep their digits elsewhere."""
    master = torch.linspace(1, 2, 40_001).to(device)
    weight, wanted = master.bfloat16(), master.cpu().clone()
    weight[::3], wanted[::3] = 3, 3
    follow([master], [weight])
    return 0.0 if torch.equal(master.cpu(), wanted) else math.inf


def join(device: torch.device) -> float:
    """Pack a norm as for the all-reduce of several ranks, and unpack it again."""
    kernels, place = place_on(device)
    norm, wire = torch.tensor(13.1, dtype=torch.float64, device=place), wires.wire_for(2.0)
    buffer, total = norm.new_empty(wires.COMMON_SIZE), torch.zeros_like(norm)
    rounded = total.float()
    pack = PackArguments(wire, buffer.data_ptr(), len(buffer), total=norm.data_ptr())
    kernels.launch("pack", pack, place)
    unpack = UnpackArguments(wire, buffer.data_ptr(), total.data_ptr(), rounded.data_ptr())
    kernels.launch("unpack", unpack, place)
    return _error(([total, rounded], _exact([norm])))


def trials_for(device: torch.device) -> dict[str, Callable[[torch.device], float]]:
    trials: dict[str, Callable[[torch.device], float]] = {
        "norms in every dtype": norms,
        "clamp": clamp,
        "Clipper with a skip": clipper_with_a_skip,
        "statistics": statistics,
        "AdamW with a skip": adamw,
        "fingerprints": fingerprint,
        "masters": masters,
        "joining ranks": join,
    }
    if device.type == "cuda":
        trials["the step in a graph"] = partial(adamw, in_graph=True)
    return trials
