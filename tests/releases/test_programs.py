"""What a release offered to programs keeps working."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

PROGRAM = Path(__file__).with_name("program.py")


def test_a_program_finds_every_released_name_and_hears_the_same_events(release, checkpoint, tmp_path, monkeypatch):
    then = json.loads(release.run(PROGRAM, checkpoint))
    monkeypatch.setenv("DMLCHAT_HOME", str(tmp_path / "another home"))

    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    now = json.loads(subprocess.check_output([sys.executable, PROGRAM, checkpoint], env=environment))

    assert {"dmlchat ask --save-case", "Service.ask async", "engine.events.Idle", "Outcome.reset plain"} < {
        *then["surface"]
    }
    assert set(then["surface"]) - set(now["surface"]) == set()
    assert "Idle" in then["chat"][0] and now["chat"] == then["chat"]
