"""The cache behind the functions."""

from tensorops.base.bounded_cache import BoundedCache


def test_an_entry_that_was_used_outlives_newer_ones():
    cache = BoundedCache(3)
    for key in "abc":
        cache.add(key, key.upper())
    assert cache.get("a") == "A"
    cache.add("d", "D")
    assert [cache.get(key) for key in "abcd"] == ["A", None, "C", "D"]


def test_a_new_entry_stays_even_if_all_the_others_were_used():
    cache = BoundedCache(2)
    for key in "abc":
        cache.add(key, key.upper())
        cache.get(key)
    assert [cache.get(key) for key in "abc"] == [None, "B", "C"]
    cache.add("too heavy", "", 3)
    assert [cache.get(key) for key in ("b", "c", "too heavy")] == ["B", "C", None]


def test_a_heavy_entry_displaces_several():
    cache = BoundedCache(4)
    for key in "abcd":
        cache.add(key, key)
    cache.add("heavy", "heavy", 3)
    assert (len(cache), cache.weight, cache.get("d")) == (2, 4, "d")


def test_the_first_value_of_a_key_stays():
    cache = BoundedCache(4)
    assert [cache.add("a", 1, 2), cache.add("a", 2, 2), cache.weight] == [1, 1, 2]
    cache.clear()
    assert (len(cache), cache.weight, cache.get("a")) == (0, 0, None)
