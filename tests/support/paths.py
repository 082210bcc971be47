from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "scripts"
STORED = ROOT / "tests" / "stored"  # files that releases wrote
