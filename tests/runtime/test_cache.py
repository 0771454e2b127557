from concurrent.futures import ThreadPoolExecutor

from treadle.runtime.cache import Cache


def test_the_oldest_entries_make_room():
    cache = Cache(3)
    for key in range(5):
        cache.put(key, str(key))
    assert cache == {2: "2", 3: "3", 4: "4"}


def test_bytes_are_bounded_but_the_newest_entry_stays():
    cache = Cache(100, max_bytes=10)
    for key in "abc":
        cache.put(key, key, nbytes=4)
    assert list(cache) == ["b", "c"]
    cache.put("huge", "huge", nbytes=50)
    assert list(cache) == ["huge"]
    cache.clear()
    for key in "de":
        cache.put(key, key, nbytes=5)
    assert list(cache) == ["d", "e"]


def test_threads_that_race_share_one_value_and_keep_the_bounds():
    roomy, tight = Cache(1000), Cache(20, max_bytes=100)

    def fill(_):
        for key in range(1000):
            tight.put(key % 50, object(), nbytes=10)
        return [roomy.put(key, object()) for key in range(1000)]

    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(fill, range(4))
    assert all(each == first for each in others)
    assert len(tight) <= 10
