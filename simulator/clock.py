"""The SimPy clock, with a fixed order for simultaneous events. It skips ticks that have no work."""

from collections.abc import Generator
from enum import IntEnum
from weakref import WeakSet

import simpy

Process = Generator[simpy.Event, int]


class Order(IntEnum):
    """The order of simultaneous events. Each first processes the impressions, clicks and window closes that are due."""

    GUARD = 2
    RETRAIN = 3
    GO_LIVE = 4
    PUBLISH = 5


class Tick(simpy.Event):
    """An event at `time_us` with the priority `order`. Its value is `time_us`."""

    _ok = True

    def __init__(self, clock: Clock, time_us: int, order: Order) -> None:
        self.env, self.callbacks, self._value = clock, [], time_us
        clock.schedule(self, order, time_us - clock._now)  # type: ignore[arg-type]


class Clock(simpy.Environment):
    def __init__(self, origin_us: int) -> None:
        super().__init__(origin_us - 1)
        self.origin_us = origin_us
        self._loaded_us = origin_us - 1
        self._processes: WeakSet[Process] = WeakSet()

    def start_process(self, process: Process) -> None:
        self._processes.add(process)
        self.process(process)

    def close_processes(self) -> None:
        """Close the suspended processes, whose reference cycles keep models alive until a full garbage collection."""
        for process in list(self._processes):
            process.close()

    def schedule_tick(self, interval_us: int, due_us: int, order: Order) -> Tick:
        """Schedule the first tick from `due_us` on, or from the end of the loaded rows, where new work may arrive."""
        time_us: int = self._now + 1  # type: ignore[assignment]
        if due_us > time_us:
            time_us = min(due_us, self._loaded_us + 1)
        if interval_us:
            time_us += (self.origin_us - time_us) % interval_us if time_us > self.origin_us else interval_us
        return Tick(self, time_us, order)

    def run_through(self, loaded_us: int) -> None:
        """Run every event up to and including `loaded_us`, the time up to which the log is loaded."""
        self._loaded_us = loaded_us
        while self._queue and self._queue[0][0] <= loaded_us:
            self.step()
