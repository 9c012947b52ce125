"""Runs the host's blocking code for several conditionings so that their model calls go out together."""

import contextvars
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Lanes:
    """Each task has a thread, but only one runs at a time, until it ends or asks.

    So what the tasks share (a ControlNet, another pack's wrapper) need not be thread-safe, and the order is the same in
    every run. When all have stopped, their questions are answered in one round.
    """

    def __init__(self, count: int, answer: Callable[[Mapping[int, Any]], Mapping[int, Any]]) -> None:
        self._answer = answer
        self._threads = [ThreadPoolExecutor(1, "blockstride-lane") for _ in range(count)]
        self._stops: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._here = threading.local()

    def ask(self, question: Any) -> Any:
        if not getattr(self._here, "in_lane", False):
            return self._answer({0: question})[0]
        answer: Future[Any] = Future()
        self._stops.put((question, answer))
        return answer.result()

    def run(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        results: dict[int, T] = {}
        asking: dict[int, tuple[Any, Future[Any]]] = {}

        def until_it_stops(lane: int) -> None:
            stop = self._stops.get()
            if isinstance(stop, Future):
                results[lane] = stop.result()
            else:
                asking[lane] = stop

        try:
            for lane, task in enumerate(tasks):
                started = self._threads[lane].submit(contextvars.copy_context().run, self._work, task)
                started.add_done_callback(self._stops.put)
                until_it_stops(lane)
            while asking:
                answers = self._answer({lane: question for lane, (question, _) in asking.items()})
                for lane in sorted(asking):
                    asking.pop(lane)[1].set_result(answers[lane])
                    until_it_stops(lane)
        finally:
            for stop in asking.values():
                while not isinstance(stop, Future):
                    stop[1].cancel()
                    stop = self._stops.get()
        return [results[lane] for lane in range(len(tasks))]

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()

    def _work(self, task: Callable[[], T]) -> T:
        self._here.in_lane = True
        return task()
