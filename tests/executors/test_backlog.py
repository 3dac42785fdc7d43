import threading

from rowmill.errors import PromptError
from rowmill.executors.backlog import Backlog


class Doubling:
    def __init__(self):
        self.threads = set()

    def size(self, item):
        return 1

    def tokenise(self, items):
        self.threads.add(threading.current_thread())
        if -1 in items:
            raise PromptError("one of them is bad")
        return [2 * item for item in items]


def backlog_of(items):
    backlog = Backlog()
    backlog.add(dict(enumerate(items)))
    return backlog


def test_items_are_tokenised_on_another_thread_and_leave_in_order():
    task, backlog = Doubling(), backlog_of(range(300))
    assert [backlog.pop(task) for _ in range(300)] == [(n, n, 2 * n) for n in range(300)]
    assert not backlog and threading.current_thread() not in task.threads


def test_a_batch_with_a_bad_item_is_left_to_be_encoded_singly():
    backlog = backlog_of([-1, *range(1, 200)])
    found = [backlog.pop(Doubling())[2] for _ in range(200)]
    assert (found[:128], found[128]) == ([None] * 128, 256)


def test_an_item_can_be_dropped_wherever_it_waits():
    task, backlog = Doubling(), backlog_of(range(2000))
    backlog.pop(task)
    assert backlog.drop({0, 1, 500, 1999}) == [1, 500, 1999]
    left = [backlog.pop(task)[0] for _ in range(len(backlog))]
    assert left == [n for n in range(2, 1999) if n != 500]
