"""ptx.py on a GPU, and interpreted.py under TRITON_INTERPRET=1. All other code is the same."""

import triton

if triton.knobs.runtime.interpret:
    from tp_layers.kernels.compute.triton import interpreted as _chosen
else:
    from tp_layers.kernels.compute.triton import ptx as _chosen  # type: ignore[no-redef]

load_acquire = _chosen.load_acquire
store_release = _chosen.store_release
fence_before_tma = _chosen.fence_before_tma
nanoseconds = _chosen.nanoseconds
give_up = _chosen.give_up
dot = _chosen.dot
rounded = _chosen.rounded
