"""A GPU that computes nothing, on which torch's CUDA build runs on a machine without a card.

    make test-null-gpu                                  # makes .venv-cuda, and runs this folder
    .venv-cuda/bin/python -m tests.null_gpu pytest tests/null_gpu/test_library.py
    .venv-cuda/bin/python -m tests.null_gpu megatron pretrain --mock-data ...

library/ is preloaded in place of CUDA 13's runtime and driver, cuBLAS, cuDNN and NCCL.

- Real: ATen's checks, the choice of attention kernel, the caching allocator, autograd's device
  thread, ProcessGroupNCCL, Triton's compiler and launcher, the rules of graph capture, and all
  host time above those libraries.
- Not there: values, device time, and those libraries' own checks and host time. A read from the
  device gives zeros, so a branch on data takes its empty side. A host access segfaults.

    NULL_GPU_SM=90            the card: 70, 75, 80, 86, 89, 90, 100 or 120
    NULL_GPU_COUNT=8          how many
    NULL_GPU_GIB              the memory of each, in place of that card's own
    NULL_GPU_FAIL_CAPTURE=N   a process's Nth capture fails
    NULL_GPU_LOG=PREFIX       each process writes PREFIX.PID, which `log.read` reads
    NULL_GPU_CACHE            holds the builds and Triton's cache; ~/.cache/megatron-null-gpu

A test in this folder has an H100 in its own process, and takes its tools from `harness`:

    with recording():  # A graph keeps its arguments only if it is captured in a recording.
        graph, _ = GraphCapturer(device).capture(lambda: work(static))
        static.fill_(7)
        with recording() as replayed:
            graph.replay()
        seven = torch.full((), 7, device=device)
        with recording() as eager:
            work(seven)
    assert_same_work(replayed, eager)
    assert not eager.syncs and not races(eager)
    assert eager.of("triton")[0].arguments["first_sample"].value == 7

    logs = run("pretrain", *rig("--bf16", layout(tp=2)), sm=80)  # one for each rank
    assert len(logs[0].step(2).syncs) == 1 and not deadlock(logs)

`on_ranks` and `forked` run a function on forked ranks, or in one new process, and on any card.
Under EP they make up the experts' counts: `routing="even"` by default, "random" or "first".
Compiling Triton's kernels is the main cost, so keep to the widths of `rig`.
"""
