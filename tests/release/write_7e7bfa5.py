import lightning_runs
import torch

import gradnorm
from gradnorm.integrations.lightning import ClipperCallback

from . import (
    POLICIES,
    PRECISIONS,
    THIRD,
    clipped_steps,
    coefficients,
    network,
    normalised_network,
    noted_steps,
    only_weights,
)
from .surface import homes, signatures, write_json

THIRD.mkdir()
write_json(THIRD / "signatures.json", signatures())
write_json(THIRD / "homes.json", homes())

saved = {}
for precision in PRECISIONS:
    model = network(torch.bfloat16)
    optimizer = gradnorm.optim.AdamW(model.parameters(), lr=2**-6, precision=precision)
    clipped_steps(model, optimizer, gradnorm.Clipper(model), range(4))
    saved[precision] = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "pickled": (model, optimizer),
        "weight": optimizer.fp32_weight(model.weight),
    }
torch.save(saved, THIRD / "adamw.pt")

masters = gradnorm.MasterGrads(model := normalised_network())
optimizer = gradnorm.optim.AdamW(masters.parameters(), lr=2**-6)
clipper = gradnorm.Clipper(masters, POLICIES["ZClip"], per_parameter=True, micro_batches=True)
report = noted_steps(model, optimizer, clipper, range(6))
torch.save((model, masters, optimizer, clipper, report, clipper.explain()), THIRD / "run.pt")
parts = {"model": model, "masters": masters, "optimizer": optimizer}
torch.save({name: part.state_dict() for name, part in parts.items()}, THIRD / "states.pt")
clipper.save_history(THIRD / "history.pt")
expected = {"passes": report.micro_batch_norms(), "norms": report.norms()}
noted_steps(model, optimizer, clipper, range(6, 9))
expected["weights"] = [each.tolist() for each in masters.parameters()]
write_json(THIRD / "run.json", expected)

# Clippers that their model holds, one of each kind of source.
model = network()
groups = [{"params": [model.weight], "max_norm": 0.5}, {"params": [model.bias]}]
model.clippers = {
    "parameters": gradnorm.Clipper(model.parameters(), POLICIES["AdaGC"]),
    "ClipMeter": gradnorm.Clipper(model, gradnorm.policies.ClipMeter()),
    "groups": gradnorm.Clipper(groups, 0.25, history=0),
    "counted": gradnorm.Clipper(model.named_parameters(), 1, "inf", counted=only_weights),
}
for clipper in model.clippers.values():
    coefficients(clipper, model, range(6))
torch.save(model, THIRD / "model_with_clippers.pt")

callback = ClipperCallback(POLICIES["AdaGC"])
lightning_runs.fit(lightning_runs.Module(nan_at=2), callback)
torch.save(callback, THIRD / "callback.pt")
