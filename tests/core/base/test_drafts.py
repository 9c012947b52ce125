import os
import subprocess
import sys
from pathlib import Path

import pytest

from blockstride.core.split.strategies import StrategyStore

KILLED_WHILE_SAVING = """
import os, pathlib, sys
from blockstride.core.split.strategies import StrategyStore
pathlib.Path.replace = lambda *paths: os._exit(9)
verdicts = StrategyStore(pathlib.Path(sys.argv[1]))
verdicts.add("key", {"block": "lean"})
verdicts.save()
"""


@pytest.mark.slow
def test_the_draft_of_a_killed_writer_goes_and_other_files_stay(tmp_path):
    subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path / "proofs.json"], cwd=tmp_path
    )
    assert len(list(tmp_path.iterdir())) == 1
    others = {tmp_path / "proofs.2024", tmp_path / f"proofs.json.{os.getppid()}.draft"}
    for file in others:
        file.touch()
    StrategyStore(tmp_path / "proofs.json")
    assert set(tmp_path.iterdir()) == others


def test_a_write_that_fails_leaves_no_draft(tmp_path, monkeypatch):
    def refuse(draft, target):
        raise PermissionError("another process has the file open")

    monkeypatch.setattr(Path, "replace", refuse)
    strategies = StrategyStore(tmp_path / "proofs.json")
    strategies.add("key", {"block": "lean"})
    strategies.save()
    assert list(tmp_path.iterdir()) == []
