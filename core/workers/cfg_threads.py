"""Runs the host's blocking code for several conditionings, and batches their model calls."""

import contextvars
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")


class _Waiting(NamedTuple):
    """A task that has stopped in `ask`."""

    question: Any
    answer: Future[Any]


class CfgThreads:
    """Coroutines made of threads, one for each CFG group.

    Only one task runs at a time, until it ends or calls `ask`. So what the tasks share (a
    ControlNet, another pack's wrapper) need not be thread-safe, and the order is the same in every
    run. When all have stopped, their questions are answered in one round.
    """

    def __init__(
        self, count: int, answer: Callable[[Mapping[int, Any]], Mapping[int, Any]]
    ) -> None:
        """`answer` turns a round's questions into their answers. Both are keyed by CFG group."""
        self._answer = answer
        self._threads = [ThreadPoolExecutor(1, "blockstride-lane") for _ in range(count)]
        self._stops: queue.SimpleQueue[_Waiting | Future[Any]] = queue.SimpleQueue()
        """Tells why the running task has stopped: it is waiting, or here is its finished future."""
        self._thread_state = threading.local()

    def ask(self, question: Any) -> Any:
        """Wait for the next round and return the answer. Outside a task, answer at once."""
        if not getattr(self._thread_state, "runs_tasks", False):
            return self._answer({0: question})[0]
        answer: Future[Any] = Future()
        self._stops.put(_Waiting(question, answer))
        return answer.result()

    def run(self, tasks: Sequence[Callable[[], Result]]) -> list[Result]:
        """Run one task for each CFG group, and return their results in order."""
        results: dict[int, Result] = {}
        waiting: dict[int, _Waiting] = {}

        def wait_until_it_stops(cfg_group: int) -> None:
            stop = self._stops.get()
            if isinstance(stop, _Waiting):
                waiting[cfg_group] = stop
            else:
                results[cfg_group] = stop.result()

        try:
            for cfg_group, task in enumerate(tasks):
                context = contextvars.copy_context()
                future = self._threads[cfg_group].submit(context.run, self._run_task, task)
                future.add_done_callback(self._stops.put)
                wait_until_it_stops(cfg_group)
            while waiting:
                answers = self._answer(
                    {cfg_group: stop.question for cfg_group, stop in waiting.items()}
                )
                for cfg_group in sorted(waiting):
                    waiting.pop(cfg_group).answer.set_result(answers[cfg_group])
                    wait_until_it_stops(cfg_group)
        finally:
            for stop in waiting.values():
                self._unwind(stop)
        return [results[cfg_group] for cfg_group in range(len(tasks))]

    def close(self) -> None:
        """End the threads."""
        for thread in self._threads:
            thread.shutdown()

    def _run_task(self, task: Callable[[], Result]) -> Result:
        self._thread_state.runs_tasks = True
        return task()

    def _unwind(self, stop: _Waiting | Future[Any]) -> None:
        """Cancel a waiting task's question, and any that it asks next, until the task has ended."""
        while isinstance(stop, _Waiting):
            stop.answer.cancel()
            stop = self._stops.get()
