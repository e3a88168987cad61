import itertools
import threading

import pytest

from segtrain.threads import map_ahead


def test_results_come_in_order_though_the_work_ends_out_of_order():
    second_is_done = threading.Event()

    def square(number):
        if number == 0:
            assert second_is_done.wait(60)
        second_is_done.set()
        return number**2

    assert list(map_ahead(square, range(5), ahead=2)) == [0, 1, 4, 9, 16]


def test_it_takes_no_more_than_it_may_and_closing_ends_its_threads():
    items, threads = itertools.count(), set()
    results = map_ahead(lambda _: threads.add(threading.current_thread()), items, ahead=2)
    next(results)
    results.close()
    assert next(items) == 3
    assert not any(thread.is_alive() for thread in threads)


def test_a_failure_is_raised_in_its_turn():
    results = map_ahead(lambda number: 6 // number, [3, 2, 0, 1], ahead=3)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
