import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from treadle.devices import kernel_store
from treadle.devices.kernel_store import load, save


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def files_in(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file())


@pytest.mark.parametrize("key", ["", "../a/b", "\udcff\0", "x" * 100_000], ids=len)
def test_an_entry_is_what_was_last_saved(key):
    assert load(key) is None
    for data in b"first", b"":
        save(key, data)
        assert load(key) == data
    assert load(key + "other") is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda path: path.chmod(0o620),
        lambda path: path.chmod(0o602),
        lambda path: path.symlink_to(path.rename(path.with_name("moved"))),
        lambda path: (path.unlink(), os.mkfifo(path)),
    ],
    ids=["emptied", "cut", "changed", "group may write", "all may write", "link", "pipe"],
)
def test_a_doubtful_entry_is_missing_until_it_is_saved_again(cache, damage):
    save("key", b"code")
    damage(*files_in(cache))
    assert load("key") is None
    save("key", b"code")
    assert load("key") == b"code"


def test_another_users_entry_is_not_loaded(monkeypatch):
    save("key", b"code")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert load("key") is None


def test_an_entry_is_no_good_under_another_key(cache):
    save("a", b"code of a")
    save("b", b"code of b")
    first, second = files_in(cache)
    first.replace(second)
    assert load("a") is load("b") is None


def test_a_folder_that_cannot_be_made_stores_nothing(cache):
    (cache / "treadle").write_text("a file is in the way")
    save("key", b"code")
    assert load("key") is None


def test_the_least_recently_used_entries_go(cache, monkeypatch):
    monkeypatch.setattr(kernel_store, "MAX_BYTES", 1 << 20)
    save("in use", bytes(10_000))
    for number in range(300):
        for path in files_in(cache) if number % 10 == 0 else ():  # file times are coarse
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert load("in use") is not None
        save(str(number), bytes(10_000))
    save("too large", bytes(2 << 20))
    assert 1 << 19 < sum(path.stat().st_size for path in files_in(cache)) <= 1 << 20
    assert load("0") is None
    assert load("299") is not None


def test_what_a_killed_writer_left_goes(cache):
    save("key", b"code")
    [entry] = files_in(cache)
    (draft := entry.with_name("half.draft")).write_bytes(b"co")
    os.utime(draft, (0, 0))
    save("key", b"code")
    assert files_in(cache) == [entry]


def test_readers_see_whole_entries_while_others_write():
    versions = [bytes([number]) * 100_000 for number in range(4)]

    def work(data):
        for _ in range(20):
            save("key", data)
            assert load("key") in versions

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, versions))
