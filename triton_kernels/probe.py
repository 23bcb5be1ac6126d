"""An empty kernel. Its launch shows whether Triton can compile for a GPU and reach its driver."""

import triton


@triton.jit
def probe() -> None:
    pass
