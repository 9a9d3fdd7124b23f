from helpers import ROOT
from mutations import MUTATIONS


def test_the_mutations_still_match_the_source():
    for name, (file, old, _, tests) in MUTATIONS.items():
        assert (ROOT / "aioflow" / file).read_text().count(old) == 1, name
        assert (ROOT / tests).exists()
