"""Unit tests of the comparison, which takes its installer from scripts/."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "scripts"))
