"""A thread pool in which tenants take turns."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenwire_server.engine.fair_queue import FairQueue

_Result = TypeVar("_Result")


@dataclass(eq=False)
class _Task:
    tenant: str
    work: Callable[[], Any]
    future: Future[Any]


class FairPool:
    """A tenant may use up to `threads`. The pool has one more, so that a second tenant never waits."""

    def __init__(self, name: str, threads: int, niceness: int = 0) -> None:
        self._name, self._most_each, self._niceness = name, threads, niceness
        self._waiting: FairQueue[_Task] = FairQueue(lambda task: task.tenant)
        self._held = Counter[str]()
        self._changed = threading.Condition()
        self._threads = 0
        self._closed = False

    def submit(self, tenant: str, work: Callable[[], _Result]) -> Future[_Result]:
        """Work whose future is cancelled before its turn never starts."""
        task = _Task(tenant, work, Future())
        with self._changed:
            self._waiting.drop(lambda waiting: waiting.future.cancelled())
            self._waiting.append(task)
            if self._threads <= self._most_each:
                self._threads += 1
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            self._changed.notify()
        return task.future

    def close(self) -> None:
        """Let the threads end once they have nothing to do."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _serve(self) -> None:
        if self._niceness and sys.platform == "linux":  # elsewhere it would apply to the whole process
            os.nice(self._niceness)
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """Run one task. Its locals die with this call, so an idle thread keeps no request alive."""
        with self._changed:
            while not (task := self._waiting.head(self._held)) or self._held[task.tenant] >= self._most_each:
                if self._closed:
                    return False
                self._changed.wait()
            self._waiting.take(task)
            self._held[task.tenant] += 1
        tenant = task.tenant
        if task.future.set_running_or_notify_cancel():
            try:
                task.future.set_result(task.work())
            except BaseException as error:
                task.future.set_exception(error)
        del task  # an error's traceback holds this frame, so `task` would close a reference cycle
        with self._changed:
            self._held -= Counter([tenant])
        return True
