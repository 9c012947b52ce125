import json

import pytest

from blockstride.core.base.json_store import JsonStore


@pytest.fixture
def file(tmp_path):
    return tmp_path / "store" / "entries.json"


def test_entries_reach_the_file_and_another_store(file):
    assert JsonStore(file).read() == {}
    JsonStore(file).update({"a": [1, 2]})
    assert json.loads(file.read_text()) == {"a": [1, 2]}
    assert JsonStore(file).read() == {"a": [1, 2]}


@pytest.mark.parametrize(
    "damage",
    [b"", b'{"a": 1', b"[1, 2]", b"\xff\xfe\xff", b"[" * 100_000],
    ids=["empty", "cut_off", "no_object", "no_text", "too_deep"],
)
def test_a_damaged_file_counts_as_empty_and_is_replaced(file, damage):
    file.parent.mkdir()
    file.write_bytes(damage)
    store = JsonStore(file)
    assert store.read() == {}
    store.update({"b": 2})
    assert json.loads(file.read_text()) == {"b": 2}


def test_entries_stay_in_memory_if_the_folder_cannot_be_written(file):
    file.parent.write_text("a file in the folder's place, which stops even root")
    JsonStore(file).update({"a": 1})
    JsonStore(file).update({"b": 2})
    assert not file.exists()
    assert JsonStore(file).read() == {"a": 1, "b": 2}


def test_what_another_writer_has_stored_meanwhile_is_kept(file):
    store = JsonStore(file)
    store.update({"a": 1})
    file.write_text(json.dumps({"a": 10, "other": 20}))
    store.update({"b": 2})
    assert json.loads(file.read_text()) == {"a": 10, "other": 20, "b": 2}
    assert store.read() == {"a": 10, "other": 20, "b": 2}


def test_the_entry_that_was_written_longest_ago_is_dropped_first(file):
    store = JsonStore(file, max_entries=2)
    for entries in ({"a": 1}, {"b": 2}, {"a": 3}, {"c": 4}):
        store.update(entries)
    assert store.read() == {"a": 3, "c": 4}
