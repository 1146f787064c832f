"""What our layers and stock Megatron's launch on a GPU, and how long that should take.

    fake_gpu.py   runs the real code on fake CUDA tensors and a fake group, and records a trace
    trace.py      the launches, their order and the memory that they touch; the race checker
    timeline.py   replays a trace at stated rates
    triton_kernels.py  a model of the `triton` backend's kernels, for the timeline
    calibration.py  the published times that those rates are fitted to
    cases.py      the layers that are compared
    __main__.py   `make simulate`

Its times are predictions. It follows one rank, and takes the others to be in step with it.
It changes torch for good, so it needs a process of its own.
"""
