"""Runs the host's blocking code for several conditionings so that their model calls go out together."""

import contextvars
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class CfgThreads:
    """Each task has a thread, but only one runs at a time, until it ends or asks.

    So what the tasks share (a ControlNet, another pack's wrapper) need not be thread-safe, and the order is the same in
    every run. When all have stopped, their questions are answered in one round.
    """

    def __init__(
        self, count: int, answer: Callable[[Mapping[int, Any]], Mapping[int, Any]]
    ) -> None:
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

        def until_it_stops(cfg_group: int) -> None:
            stop = self._stops.get()
            if isinstance(stop, Future):
                results[cfg_group] = stop.result()
            else:
                asking[cfg_group] = stop

        try:
            for cfg_group, task in enumerate(tasks):
                started = self._threads[cfg_group].submit(
                    contextvars.copy_context().run, self._work, task
                )
                started.add_done_callback(self._stops.put)
                until_it_stops(cfg_group)
            while asking:
                answers = self._answer(
                    {cfg_group: question for cfg_group, (question, _) in asking.items()}
                )
                for cfg_group in sorted(asking):
                    asking.pop(cfg_group)[1].set_result(answers[cfg_group])
                    until_it_stops(cfg_group)
        finally:
            for stop in asking.values():
                while not isinstance(stop, Future):
                    stop[1].cancel()
                    stop = self._stops.get()
        return [results[cfg_group] for cfg_group in range(len(tasks))]

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()

    def _work(self, task: Callable[[], T]) -> T:
        self._here.in_lane = True
        return task()
