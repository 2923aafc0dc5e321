"""What the logs can prove: that two passes are the same, and that nothing races or deadlocks."""

import collections
import itertools

from tests.null_gpu.log import Buffer


def assert_same_work(actual, expected, fixed=()):
    """Both logs launch the same kernels on the same arguments, up to a renaming of addresses.

    Memory is named by the order in which allocations are first used, and by the offset from that
    first use. What lies in the storage of a tensor in `fixed` is not renamed. What a buffer holds
    is compared wherever both logs know it.
    """
    storages = [tensor.untyped_storage() for tensor in fixed]
    spans = [range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]
    ours, theirs = _Renaming(spans), _Renaming(spans)
    pairs = itertools.zip_longest(actual.launches, expected.launches)
    for number, (one, other) in enumerate(pairs):
        where = f"launch {number}, {one}"
        assert one and other and _kernel(one) == _kernel(other), f"{where}: expected {other}"
        assert one.arguments.keys() == other.arguments.keys(), f"{where}: other arguments"
        for name, given in one.arguments.items():
            wanted = other.arguments[name]
            is_same = repr(ours(given)) == repr(theirs(wanted))  # A NaN is a value too.
            if is_same and isinstance(given, Buffer) and not given.writes:
                is_same = None in (given.data, wanted.data) or given.data == wanted.data
            assert is_same, f"{where}: {name} is {given}, not {wanted}"


def _kernel(call):
    return call.kind, call.name, call.operator, call.grid, call.details.get("checksum")


class _Renaming:
    def __init__(self, fixed):
        self._fixed, self._first_uses = fixed, {}

    def __call__(self, argument):
        if not isinstance(argument, Buffer):
            return argument
        place = address = argument.address
        if address and not any(address in span for span in self._fixed):
            key = ("address", address) if argument.block is None else argument.block
            number, first = self._first_uses.setdefault(key, (len(self._first_uses), address))
            place = number, address - first
        return place, argument.bytes, argument.dtype, argument.shape, argument.strides


def races(log):
    """Pairs of calls on two streams that share memory, which one writes, with no wait in between.

    Each stream has a vector clock, and the host has one for what it has seen finish. An allocation
    counts as a write, which catches a buffer that is freed in flight. Here every query succeeds at
    once, so those of threads that only watch, such as NCCL's watchdog, must prove nothing.
    """
    workers = {call.thread for call in log.launches}
    clocks = collections.defaultdict(collections.Counter)
    host, events, accesses, found = collections.Counter(), {}, collections.defaultdict(list), []
    for call in log:
        event = events.get(call.details.get("event"), collections.Counter())
        if call.kind == "sync" or (call.kind == "query" and call.thread in workers):
            seen = {"event": [event], "stream": [clocks[call.stream]]}
            for clock in seen.get(call.name, clocks.values()):
                host |= clock
        elif call.kind == "wait":
            clocks[call.stream] |= event
        elif call.kind == "record":
            events[call.details["event"]] = clocks[call.stream].copy()
        elif call.buffers:
            clock = clocks[call.stream]
            clock |= host
            clock[call.stream] += 1
            for stream, earlier in accesses.items():
                if stream != call.stream:
                    found += filter(None, (_race(each, call) for each in earlier[clock[stream] :]))
            accesses[call.stream].append(call)
    return found


def _race(first, second):
    for (name, one), (other_name, other) in itertools.product(
        first.buffers.items(), second.buffers.items()
    ):
        if (one.writes or other.writes) and max(one.address, other.address) < min(
            one.end, other.end
        ):
            return f"{other_name} of {second}, while {name} of {first} may be in use"
    return None


def deadlock(logs):
    """Replays the ranks' NCCL calls, and says where they get stuck, or None.

    This is the strictest reading of NCCL. Every call blocks its rank until all others in it have
    come with the same count and dtype, and so does making a communicator. Only the calls of one
    NCCL group are posted together.
    """
    queues = [collections.deque(_groups(log)) for log in logs]
    while any(queues):
        waiting = collections.defaultdict(list)
        for queue in filter(None, queues):
            channels = set()
            for call in queue[0]:
                # Each channel keeps its order. A message to oneself has both its ends here.
                if (end := (_channel(call), call.name == "recv")) not in channels:
                    channels.add(end)
                    waiting[_signature(call)].append((queue, call))
        ready = [each for key, each in waiting.items() if len(each) == key[0]]
        if not ready:
            return "; ".join(
                f"rank {rank} waits in {queue[0][0].name} {_signature(queue[0][0])}"
                for rank, queue in enumerate(queues)
                if queue
            )
        for queue, call in itertools.chain(*ready):
            queue[0] = [each for each in queue[0] if each is not call]
            if not queue[0]:
                queue.popleft()
    return None


def _groups(log):
    groups = itertools.groupby(log.of("nccl"), lambda call: call.details["group"])
    return [list(calls) for _, calls in groups]


def _channel(call):
    """The communicator, and for a message between two ranks its sender and receiver."""
    ends = call.details["rank"], call.arguments.get("peer")
    return call.details["communicator"], {"send": ends, "recv": ends[::-1]}.get(call.name)


def _signature(call):
    """How many calls must meet, and what they must agree on."""
    channel, given = _channel(call), call.arguments
    size = given.get("count"), given.get("dtype")
    if channel[1]:
        return 2, channel, *size
    return (
        call.details["size"],
        channel,
        *size,
        call.name,
        given.get("reduction"),
        given.get("peer"),
    )
