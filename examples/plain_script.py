"""An ordinary training script, which knows nothing of gradnorm. One of its samples is damaged.

`python` leaves its weights NaN from step 40 on, and `gradnorm run --guard` does not.
"""

import torch
from torch import Tensor, nn


class Magnitude(nn.Module):
    """The usual fault: the root has no finite slope at 0, which only a blank sample reaches."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(8, 32, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x).square().unflatten(1, (16, 2)).sum(2).sqrt()


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential()
    model.features, model.head = Magnitude(), nn.Linear(16, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(121):
        x = torch.randn(32, 8)
        if step == 40:
            x[0] = 0
        loss = (model(x) - x.norm(dim=1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 30 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
