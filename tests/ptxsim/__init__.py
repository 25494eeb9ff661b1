"""A PTX interpreter that gives a kernel's numbers and reports the rules that it breaks.

See docs/interpreter.md for what it models and what it cannot show.
"""

from tests.ptxsim.device import Device
from tests.ptxsim.faults import Fault, Rule
from tests.ptxsim.scheduler import EARLY, LATE, Schedule, shuffled

__all__ = ["EARLY", "LATE", "Device", "Fault", "Rule", "Schedule", "shuffled"]
