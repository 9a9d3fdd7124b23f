"""aioflow beside its peers: `python -m benchmarks [SUITE...]`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # for its servers and HTTP client
sys.path.append(str(Path(__file__).parent.parent / "examples"))
