"""Claims that only one thread may win. These bite hardest on a free-threaded Python."""

import threading
from concurrent.futures import ThreadPoolExecutor

from treadle.runtime.completion import Completion, all_of
from treadle.runtime.priority import Priority, ShareQueue

THREADS, COUNT = 4, 20_000


def race(function):
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        return function(number)

    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(run, range(THREADS)))


def test_a_completion_is_finished_once():
    completions = [Completion() for _ in range(COUNT)]
    joined = all_of(completions)
    assert sum(race(lambda number: sum(each.finish(number) for each in completions))) == COUNT
    assert joined.done


def test_each_queued_item_is_popped_once():
    queue = ShareQueue()
    for item in range(COUNT):
        queue.push(item, Priority(item % 3))
    popped = race(lambda _: list(iter(queue.pop, None)))
    assert sorted(item for items in popped for item in items) == list(range(COUNT))
