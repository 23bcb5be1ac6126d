"""AdamW in float64, as the paper writes it, and the error that rounding allows."""

from contextlib import contextmanager

import oracle
import torch

KEYS = "exp_avg", "exp_avg_sq"


def whole(tensor):
    return oracle.dense(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor)


def parameters_like(*gradients):
    """Random parameters that have exactly these tensors as gradients."""
    parameters = [torch.nn.Parameter(torch.randn_like(gradient)) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient
    return parameters


def exact_weight(parameter, state):
    """The weight in float64, with its remainder counted in units of fp32's last place."""
    weight = whole(parameter)
    if not state or "remainder_high" not in state:
        return weight
    remainder = 256 * whole(state["remainder_high"]) + whole(state["remainder_low"])
    remainder -= 65536 * (remainder >= 32768)
    # Below a power of two, the last place is half as large.
    exponent = (weight.abs() * (1 - 2**-20 * (remainder < 0))).frexp().exponent
    exact = weight + weight.sign() * remainder * 2.0 ** (exponent.double().clamp(min=-125) - 24)
    return torch.where(weight.isfinite(), exact, weight)


def _roundings(parameter, group):
    """The relative error of storing the weight, exp_avg and exp_avg_sq."""
    precision = group.get("precision", "stochastic")
    if parameter.dtype is not torch.bfloat16 or precision == "nearest":
        return [torch.finfo(parameter.dtype).eps / 2] * 3
    either_neighbour, fp32 = 2**-7, 2**-24
    return {
        "stochastic": [either_neighbour] * 3,
        "fp32_weights": [fp32, either_neighbour, either_neighbour],
        "fp32": [fp32] * 3,
    }[precision]


def _expected(parameter, state, group, factor):
    """The new step count, and each new tensor with the size of the terms that it is a sum of."""
    (beta1, beta2), lr = group["betas"], float(group["lr"])
    weight, gradient = exact_weight(parameter, state), whole(parameter.grad) * factor
    gradient = -gradient if group["maximize"] else gradient
    mean, square = (whole(state[key]) if state else torch.zeros_like(weight) for key in KEYS)
    step = float(state["step"]) + 1 if state else 1
    terms = beta1 * mean.abs() + (1 - beta1) * gradient.abs()
    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * gradient**2
    rate = lr / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + group["eps"])
    new = weight - lr * group["weight_decay"] * weight - rate * mean
    return step, [(new, weight.abs() + rate * terms), (mean, terms), (square, square)]


def assert_scaled(gradient, expected, slack=0.0):
    """The factor and the product are rounded in the arithmetic, and the result as it is stored."""
    info = torch.finfo(gradient.dtype)
    rounding = info.eps / 2 + min(info.eps, 2**-23) + slack
    torch.testing.assert_close(whole(gradient), expected, rtol=rounding, atol=info.tiny * info.eps)


@contextmanager
def one_step(optimizer, factor=1.0, slack=0.0, written=False):
    """The block takes one step on the gradients times `factor`, and leaves them as they are.

    `factor` may be a function of the parameter, and `slack` is its relative error. With
    `written`, it leaves the gradients multiplied instead.
    """
    stepped = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    factor_of = {p: factor(p) if callable(factor) else factor for p in stepped}.get
    cases = [
        (p, group, whole(p.grad), *_expected(p, optimizer.state.get(p), group, factor_of(p)))
        for group in optimizer.param_groups
        for p in group["params"]
        if p.grad is not None
    ]
    assert cases
    yield
    for position, (parameter, group, gradient, step, expected) in enumerate(cases):
        state, info = optimizer.state[parameter], torch.finfo(parameter.dtype)
        assert state["step"] == step
        if written:
            assert_scaled(parameter.grad, gradient * factor_of(parameter), slack)
        else:
            assert torch.equal(whole(parameter.grad), gradient)
        # In float64, 1 - beta2 ** step cancels three digits.
        arithmetic = (1e-12 if parameter.dtype is torch.float64 else 6e-7) + 2 * slack
        results = exact_weight(parameter, state), *(whole(state[key]) for key in KEYS)
        for result, rounding, (value, terms) in zip(
            results, _roundings(parameter, group), expected
        ):
            allowed = rounding * value.abs() + arithmetic * terms + info.tiny * info.eps
            assert ((result - value).abs() <= allowed).all(), (position, parameter.shape)


@contextmanager
def no_step(optimizer, *others):
    """The block changes no bit. State that it creates is zero."""

    def tensors(p):
        return [p, *filter(torch.is_tensor, optimizer.state.get(p, {}).values())]

    parameters = [p for group in optimizer.param_groups for p in group["params"]] + list(others)
    before = [[whole(tensor) for tensor in tensors(p)] for p in parameters]
    yield
    for parameter, old in zip(parameters, before):
        new = [whole(tensor) for tensor in tensors(parameter)]
        assert all(map(oracle.same_bits, old, new))
        assert not any(tensor.any() for tensor in new[len(old) :])


def tensors_of(optimizer, parameter):
    """The parameter and its state tensors, without the step count."""
    state = optimizer.state[parameter]
    return [parameter.detach(), *(state[key] for key in sorted(state) if key != "step")]
