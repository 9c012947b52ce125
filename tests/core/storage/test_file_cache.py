import os
import threading
import time

import pytest

from blockstride.core.base.errors import CannotBake
from blockstride.core.storage.file_cache import FileCache


@pytest.fixture
def get(tmp_path):
    """Asks a folder with room for three files for the one of a digit."""

    def get(digit, size=100, in_use=(), before=lambda: None):
        def write(file):
            before()
            file.write(digit.encode() * size)
            return {"digit": digit}

        cached = FileCache(tmp_path, 300, lambda: None).get(digit * 32, size, write, in_use)
        time.sleep(0.02)  # files' times are no finer
        return cached

    return get


def digits_in(folder):
    return "".join(sorted(path.stem[-1] for path in folder.glob("blockstride-*.safetensors")))


def test_the_least_recently_used_file_goes_unless_it_is_in_use(get, tmp_path):
    files = {digit: get(digit).path for digit in "123"}
    assert not get("1").is_new
    get("4")
    assert digits_in(tmp_path) == "134"
    get("5", in_use={files["3"]})
    assert digits_in(tmp_path) == "345"


def test_a_file_that_could_never_fit_drops_nothing(get, tmp_path):
    get("1")
    with pytest.raises(CannotBake, match="BLOCKSTRIDE_BAKE_GB"):
        get("2", size=301)
    assert digits_in(tmp_path) == "1"


def test_other_files_are_neither_counted_nor_touched(get, tmp_path):
    names = "mine.safetensors", f"blockstride-{'a' * 32} copy.safetensors", "mine.json", "a.draft"
    for name in names:
        (tmp_path / name).write_bytes(bytes(1000))
    for digit in "1234":
        get(digit)
    assert all((tmp_path / name).stat().st_size == 1000 for name in names)


@pytest.mark.parametrize("damage", ["byte", "cut", "gone", "record", "facts", "no record"])
def test_a_damaged_file_is_made_again(get, damage):
    file = get("1").path
    record = file.with_suffix(".json")
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    if damage in ("byte", "cut"):
        file.write_bytes(b"1" * 99 + (b"0" if damage == "byte" else b""))
        os.utime(file, ns=times)
    elif damage in ("record", "facts"):
        record.write_text("[" if damage == "record" else record.read_text().replace("digit", "x"))
    else:
        (file if damage == "gone" else record).unlink()
    assert get("1") == (file, {"digit": "1"}, True) and file.read_bytes() == b"1" * 100


def test_what_a_killed_writer_left_is_removed(get, tmp_path):
    draft = tmp_path / f"blockstride-{'a' * 32}.draft"
    draft.touch()
    get("1")
    assert not draft.exists()


def test_two_who_ask_at_once_share_one_file_and_never_see_half_of_it(get, tmp_path):
    seen = []

    def look():
        time.sleep(0.2)
        seen.append(digits_in(tmp_path))

    threads = [threading.Thread(target=get, args=["1"], kwargs={"before": look}) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [""] and digits_in(tmp_path) == "1"
