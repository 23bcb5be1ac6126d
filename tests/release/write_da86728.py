import torch

import gradnorm

from . import (
    POLICIES,
    SECOND,
    NamedClipper,
    adamw_run,
    clipped_steps,
    coefficients,
    network,
    only_weights,
    second_policies,
)
from .surface import homes, write_json

SECOND.mkdir()
write_json(SECOND / "homes.json", homes())

saved = {}
for name, policy in second_policies().items():
    clipper = gradnorm.Clipper(model := network(), policy)
    coefficients(clipper, model, range(6))
    saved[name] = {"state": clipper.state_dict(), "next": coefficients(clipper, model, range(6, 9))}
torch.save(saved, SECOND / "policies.pt")

saved = {}
for kind in ("fp32", "bf16", "masters"):
    model, masters, optimizer = adamw_run(kind)
    clipped_steps(model, optimizer, gradnorm.Clipper(model), range(4))
    parts = {"model": model, "masters": masters, "optimizer": optimizer}
    saved[kind] = {name: part.state_dict() for name, part in parts.items() if part}
    saved[kind]["pickled"] = parts
torch.save(saved, SECOND / "adamw.pt")

model, masters, optimizer = adamw_run("masters")
clipper = gradnorm.Clipper(masters, second_policies()["PerGroup"], history=8, statistics=True)
clipped_steps(model, optimizer, clipper, range(6))
torch.save((model, masters, optimizer, clipper), SECOND / "run.pt")
clipper.save_history(SECOND / "history.pt")
expected = {"finding": clipper.explain().step}
expected["weights"] = clipped_steps(model, optimizer, clipper, range(6, 9))
write_json(SECOND / "run.json", expected)

# Clippers that their model holds, one of each kind of source.
model = network()
groups = [{"params": [model.weight], "max_norm": 0.5}, {"params": [model.bias]}]
model.clippers = {
    "module": gradnorm.Clipper(model, POLICIES["AdaGC"], per_parameter=True, statistics=True),
    "subclass": NamedClipper(model, "mine"),
    "groups": gradnorm.Clipper(groups, 0.25, history=0),
    "counted": gradnorm.Clipper(model.named_parameters(), 1, "inf", counted=only_weights),
}
for clipper in model.clippers.values():
    coefficients(clipper, model, range(6))
model.zero_grad()
model(torch.tensor([3.0, 4.0], dtype=torch.float64)).sum().backward()
model.report = gradnorm.Clipper(model, per_parameter=True, statistics=True).clip_()
torch.save(model, SECOND / "model_with_clippers.pt")
