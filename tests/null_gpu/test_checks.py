"""Each check must find a fault that is planted in real calls to torch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from tests.null_gpu import triton_ir
from tests.null_gpu.harness import deadlock, layout, on_ranks, races, recording
from tests.null_gpu.log import _Ranges
from tests.null_gpu.test_library import scale


def empty(size=16):
    return torch.empty(size, device="cuda")


def in_flight(touch, group, sends=False):
    x, first = empty(), empty().long()
    work = dist.all_gather([empty(), empty()], x, group, True) if sends else None
    work = work or dist.all_reduce(x, group=group, async_op=True)
    touch(x, first)
    work.wait()
    x.add_(1)


def freed_in_flight(group):
    x = empty(1000)
    work = dist.all_reduce(x, group=group, async_op=True)
    x.untyped_storage().resize_(0)
    empty(1000)
    work.wait()


def exchange(group, sends_first, grouped=False):
    peer = 1 - group.rank()
    steps = [(dist.isend, empty()), (dist.irecv, empty())][:: 1 if sends_first else -1]
    if grouped:
        works = dist.batch_isend_irecv([dist.P2POp(*step, peer, group) for step in steps])
    else:
        works = [post(tensor, peer, group) for post, tensor in steps]
    for work in works:
        work.wait()


def collectives(group):
    sizes = [[4, 12], [8, 8]][group.rank()], [[4, 8], [12, 8]][group.rank()]
    dist.all_to_all_single(empty(), empty(), group=group)
    dist.all_to_all_single(empty(sum(sizes[1])), empty(), *sizes[::-1], group=group)
    dist.broadcast(empty(), 1, group)
    dist.reduce(empty(), 0, group=group)
    dist.gather(empty(), None if group.rank() else [empty(), empty()], 0, group)
    dist.scatter(empty(), None if group.rank() else [empty(), empty()], 0, group)


def triton_reads(x, first):
    scale[(1,)](x, empty(), first, 0.1, 3)


def triton_writes(x, first):
    scale[(1,)](empty(), x, first, 0.1, 3)


RACING = {
    "ATen reads what arrives": lambda group: in_flight(lambda x, _: x[5:].neg(), group),
    "ATen writes what is sent": lambda group: in_flight(lambda x, _: x.neg_(), group, True),
    "Triton reads what arrives": lambda group: in_flight(triton_reads, group),
    "Triton writes what is sent": lambda group: in_flight(triton_writes, group, True),
    "freed": freed_in_flight,
}
STUCK = {
    "both send first": lambda group: exchange(group, True),
    "other sizes": lambda group: dist.all_reduce(empty(1 + group.rank()), group=group),
    "one rank alone": lambda group: group.rank() and dist.all_reduce(empty(), group=group),
}
SOUND = {
    "Triton reads what is sent": lambda group: in_flight(triton_reads, group, True),
    "in turn": lambda group: exchange(group, group.rank()),
    "both send first, in a group": lambda group: exchange(group, True, grouped=True),
    "other collectives": collectives,
}
PROGRAMS = RACING | STUCK | SOUND


def play_all(job, world):
    logs, group = {}, dist.new_group(backend="nccl")
    for name, program in PROGRAMS.items():
        with recording() as logs[name]:
            program(group)
    return logs


@pytest.fixture(scope="module")
def played():
    return on_ranks(play_all, layout(dp=2))


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_the_planted_fault_is_found(name, played):
    logs = [each[name] for each in played]
    assert logs[1].of("nccl")
    assert [bool(races(log)) for log in logs] == [name in RACING] * 2
    assert bool(deadlock(logs)) == (name in STUCK)


def test_each_way_to_wait_for_the_device_is_one_sync():
    x, pinned = empty(), torch.empty(16, pin_memory=True)
    waits = [x.tolist, torch.cuda.synchronize, lambda: x.copy_(torch.ones(16))]
    waits += [lambda: torch.ones(16).copy_(x, non_blocking=True)]
    for work in *waits, lambda: pinned.copy_(x, non_blocking=True):
        with recording() as log:
            work()
        assert len(log.syncs) == (work in waits)


def test_a_copy_and_its_sync_are_one_wait_only_if_one_thread_makes_both():
    x, stream = empty(), torch.cuda.current_stream()
    with ThreadPoolExecutor(1) as other:
        with recording() as watched:
            x.new_empty(16, device="cpu").copy_(x, non_blocking=True)
            other.submit(stream.query).result()
            stream.synchronize()
        with recording() as apart:
            x.new_empty(16, device="cpu").copy_(x, non_blocking=True)
            other.submit(stream.synchronize).result()
    assert [call.kind for call in watched] == ["copy", "query", "sync"]
    assert [call.kind for call in watched.syncs] == ["sync"]
    assert [call.kind for call in apart.syncs] == ["copy", "sync"]


def test_a_store_is_traced_through_a_branch_but_not_through_an_index():
    ir = """tt.func public @k(%a: !tt.ptr<f32>, %b: !tt.ptr<f32>, %i: !tt.ptr<i32>, %c: i1) {
        %0 = scf.if %c -> (!tt.ptr<f32>) {
          scf.yield %a : !tt.ptr<f32>
        } else {
          scf.yield %b : !tt.ptr<f32>
        }
        %1 = tt.load %i : !tt.ptr<i32>
        %2 = tt.addptr %0, %1 : !tt.ptr<f32>, i32
        tt.store %2, %cst : !tt.ptr<f32>
    """
    assert [each.name for each in triton_ir.parse(ir) if each.is_written] == ["a", "b"]


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20), st.sampled_from([None, 1, 2]))))
def test_ranges_are_a_map_of_single_addresses(assignments):
    ranges, plain = _Ranges(), {}
    for start, end, payload in assignments:
        ranges.assign(start, end, payload)
        plain |= dict.fromkeys(range(start, end), payload)
    assert [ranges.at(at)[2] for at in range(22)] == [plain.get(at) for at in range(22)]
