"""When a warp's loads from shared memory are known to have finished.

For another warp, a load has finished once the two warps have synchronized. That is not enough for
TMA, which needs a proxy fence, or else proof that the values have arrived. The only such proof is a
finished wgmma that was computed from them, since ptxas may move any other use past the barrier.
"""

from collections import defaultdict, deque

from tests.ptxsim.ordering import PROXY_FENCED


class SharedLoads:
    """Tracks one warp's loads. A set of loads is an int, with one bit for each load."""

    def __init__(self, warp):
        self._warp = warp
        self._count = 0
        self._unfinished = deque()
        self._multiplied = deque()
        self._arrived = 0
        self.behind_register = defaultdict(int)
        self.behind_instruction = 0

    def start(self):
        """Returns the stamp of a new load."""
        warp, bit = self._warp, 1 << self._count
        queue = warp.queue("the loads")
        warp.cluster.uses_generic_proxy[queue.number] = True
        queue.now += 1
        warp.learn(queue.now)
        self._count += 1
        self._unfinished.append((bit, queue.now))
        self.behind_instruction |= bit
        return queue.now

    def feed_wgmma(self, group):
        self._multiplied.append((group, self.behind_instruction))

    def finish_wgmmas(self):
        """Marks loads as fenced, oldest first, for as long as a finished wgmma has used them."""
        warp = self._warp
        while self._multiplied and warp.knows(self._multiplied[0][0]):
            self._arrived |= self._multiplied.popleft()[1]
        while self._unfinished:
            bit, stamp = self._unfinished[0]
            if not (bit & self._arrived or warp.knows(stamp, PROXY_FENCED)):
                break
            warp.learn(stamp, PROXY_FENCED)
            self._unfinished.popleft()


def following_loads(run, sources, results):
    """Wraps `run`, so that its results depend on all the loads that its sources depend on."""

    def run_and_follow(warp, lanes):
        loads = warp.shared_loads
        loads.behind_instruction = 0
        for slot in sources:
            loads.behind_instruction |= loads.behind_register[slot]
        wait = run(warp, lanes)
        for slot in results:
            loads.behind_register[slot] = loads.behind_instruction
        return wait

    return run_and_follow
