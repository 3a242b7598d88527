"""A store whose server has frozen costs one wait and one thread, however often it is read."""

import threading
import types

import pytest
from support.job import DEADLINE

pytestmark = pytest.mark.usefixtures("with_torch")


@pytest.mark.parametrize("method", ["check", "get", "multi_get"])
def test_no_read_is_begun_while_one_is_overdue(monkeypatch, method):
    from allreduce.bootstrap import bounded_store

    thawed, begun = threading.Event(), threading.Semaphore(0)

    def answer(keys):
        begun.release()
        return thawed.wait()

    monkeypatch.setattr(bounded_store, "_ANSWER_SECONDS", 0.02)
    read = getattr(bounded_store.BoundedStore(types.SimpleNamespace(**{method: answer})), method)
    try:
        assert not any(read(["key"]) for _ in range(3))
        assert begun.acquire(timeout=DEADLINE)
        assert not begun.acquire(blocking=False)
    finally:
        thawed.set()
