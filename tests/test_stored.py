"""What earlier releases stored."""

import json

from fastvideo_cli.attention.strategy import read_strategy
from fastvideo_cli.outputs.journal import Journal
from fastvideo_cli.planning.profile import load_profile
from fastvideo_cli.settings.sources import read_config
from tests.support.oracle import random_windows, write_strategy
from tests.support.paths import STORED


def test_what_format_1_stored_still_opens(fastvideo):
    stored = json.loads((STORED / "record-1.json").read_text())["settings"]
    del stored["output_path"], stored["save_strategy"], stored["overwrite"]
    resolved = json.loads(fastvideo("generate", config=STORED / "record-1.json", device="cpu", dry_run=True).stdout)
    assert {name: resolved[name] for name in stored} == stored
    assert read_config(STORED / "config-1.yaml")["window"] == (1, 3, 3)
    assert read_strategy(STORED / "strategy-1.json").shape == (3, 4, 3)
    assert read_strategy(write_strategy("flat.json", random_windows())).shape == (3, 2, 3)
    assert load_profile(str(STORED / "profile-1.yaml")).cpu
    assert Journal(STORED, "journal-1").read(0).predictions[1].tolist() == [[3.0, 4.0]]
