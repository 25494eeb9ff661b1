"""When a warp's loads from shared memory are known to have finished.

Other warps may take a load as done once they have synchronized with its warp. TMA may not. It needs
a proxy fence, or else proof that the values have arrived: a finished wgmma that was computed from
them. Use by any other instruction proves nothing, since ptxas may move that past the barrier.
"""

from collections import defaultdict, deque

from tests.ptxsim.ordering import PROXY_FENCED


class SharedLoads:
    """One warp's. A set of loads is an int, with one bit for each."""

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
        """Takes as fenced every load up to the first that no finished wgmma has used."""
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
    """`run`, which also passes the loads behind its source registers on to its results."""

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
