"""The null GPU itself: its log, and the rules of capture."""

import threading

import pytest
import torch
import triton
import triton.language as tl

from megatron.kernels.graphs import GraphCapturer
from tests.null_gpu.harness import assert_same_work, failing_capture, forked, recording

CUDA = torch.device("cuda", 0)


@triton.jit
def scale(source, target, first, factor, rows):
    place = tl.arange(0, 16)
    target += place
    for _ in range(rows):
        tl.store(target, tl.load(source + place + tl.load(first)) * factor)
        target += 16


def work(x, first, factor=0.1):
    y = torch.addmm(x[0], x, x, alpha=factor) * factor
    result = torch.empty_like(y)
    scale[(1,)](y[1:], result, first, factor, 3)
    return result.sum()


def captured(function):
    capturer = GraphCapturer(CUDA)
    with capturer.on_own_stream():
        function()
    return capturer.capture(function)[0]


def number(value):
    return torch.tensor(value).to(CUDA)


@pytest.fixture
def x():
    return torch.empty(16, 16, device=CUDA)


def test_the_log_has_each_launch_with_its_arguments(x):
    with recording() as log:
        work(x, number([5, 7])[1:].clone())
    (product,), (kernel,) = log.of("gemm"), log.of("triton")
    assert product.arguments["alpha"] == 0.1
    assert product.arguments["mat1"].address == x.data_ptr()
    assert product.arguments["mat1"].shape == [16, 16]
    (multiply,) = (call for call in log if call.operator == "aten::mul")
    assert multiply.arguments["other"] == 0.1
    given = kernel.arguments
    assert given["source"].address == multiply.arguments["new.0"].address + 64
    assert (given["first"].value, given["factor"], given["rows"]) == (7, pytest.approx(0.1), 3)
    assert [name for name, each in kernel.buffers.items() if each.writes] == ["target"]


def test_a_value_is_followed_until_a_kernel_writes_it(x):
    first = torch.empty(2, dtype=torch.int64, device=CUDA)
    with recording() as log:
        for change in first.zero_, lambda: first.fill_(3), lambda: first.add_(1):
            change()
            work(x, first[1])
    assert [call.arguments["first"].value for call in log.of("triton")] == [0, 3, None]


def test_a_capture_runs_nothing_and_a_replay_is_what_eager_issues(x):
    with recording():
        capturer, static = GraphCapturer(CUDA), number(0)
        with capturer.on_own_stream():
            work(x, static)
        with recording() as capture:
            graph, _ = capturer.capture(lambda: work(x, static))
        assert not capture.of("gemm", "triton")

        def issued(function, *arguments):
            with recording() as log:
                function(*arguments)
            log[:] = [call for call in log if call.graph or function is work]
            return log

        work(x, static)
        static.fill_(7)
        replayed = issued(graph.replay)
        assert_same_work(replayed, issued(work, x, number(7)), fixed=[x])
        for wrong, message in [
            ((x, number(8)), "first is"),
            ((x, number(7), 0.2), "alpha is"),
            ((x.clone(), number(7)), "self is"),
        ]:
            with pytest.raises(AssertionError, match=message):
                assert_same_work(replayed, issued(work, *wrong), fixed=[x])


def test_a_replay_reads_pinned_memory_anew(x):
    pinned = torch.zeros((), dtype=torch.int64).pin_memory()
    assert pinned.is_pinned() and not torch.zeros(1).is_pinned()
    with recording():
        graph = captured(lambda: work(x, pinned.to(CUDA, non_blocking=True)))
        pinned.fill_(9)
        with recording() as log:
            graph.replay()
    assert log.of("triton")[0].arguments["first"].value == 9


def forking(x, joins):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)
    if joins:
        torch.cuda.current_stream().wait_stream(side)


def test_a_forked_stream_joins_the_capture(x):
    with recording():
        graph = captured(lambda: forking(x, joins=True))
        with recording() as log:
            graph.replay()
    assert [call.operator for call in log.launches if call.graph] == ["aten::add_"]


def earlier_event():
    event = torch.cuda.Event()
    event.record(torch.cuda.default_stream())
    return event


ILLEGAL = {
    "read": (lambda x: x.sum().item(), "capturing"),
    "pageable copy": (lambda x: x.copy_(torch.zeros(16, 16), non_blocking=True), "captur"),
    "stream sync": (lambda x: torch.cuda.current_stream().synchronize(), "capturing"),
    "device sync": (lambda x: torch.cuda.synchronize(), "capturing"),
    "event query": (lambda x: torch.cuda.current_stream().record_event().query(), "an event"),
    "other event's sync": (lambda x: earlier_event().synchronize(), "capturing"),
    "wait for earlier work": (lambda x: earlier_event().wait(), "uncaptured work"),
    "legacy stream": (
        lambda x: torch.cuda.default_stream().wait_stream(torch.cuda.current_stream()),
        "legacy stream",
    ),
    "no join": (lambda x: forking(x, joins=False), "unjoined"),
}


def error_of(name):
    x = torch.empty(16, 16, device=CUDA)
    try:
        GraphCapturer(CUDA).capture(lambda: (x.add_(1), ILLEGAL[name][0](x)))
    except RuntimeError as error:
        return str(error)
    return ""


# A failed capture leaves torch's allocator and generator in disorder, so each has a process.
@pytest.mark.parametrize("name", ILLEGAL)
def test_what_cuda_forbids_in_a_capture_fails(name):
    assert ILLEGAL[name][1] in forked(error_of, name)


def test_another_thread_may_sync_during_a_thread_local_capture(x):
    event, done = earlier_event(), []

    def meanwhile():
        x.add_(1)
        thread = threading.Thread(target=lambda: done.append(event.synchronize()))
        thread.start()
        thread.join()

    GraphCapturer(CUDA).capture(meanwhile)
    assert done


def fail_second_capture():
    x = torch.empty(16, device=CUDA)
    with failing_capture(2):
        captured(x.neg)
        with pytest.raises(RuntimeError, match="capturing"):
            captured(x.neg)


def test_a_failing_capture_can_be_planted():
    forked(fail_second_capture)


def test_a_process_can_choose_its_card():
    assert forked(torch.cuda.get_device_capability, sm=75) == (7, 5)
