"""The guard: the Clipper's step, for optimizers whose program knows nothing of gradnorm."""
