import pytest

from fleetview_core.util import pci
from fleetview_core.util.text import printable


@pytest.mark.parametrize("spelling", ["PCI:0000:9b:00", "0000:9b:00.0", "00000000:9B:00.0", "9b:00.0"])
def test_pci_spellings(spelling):
    assert pci.normalise(spelling) == "0000:9b:00.0"


def test_terminal_codes_are_spelled_out():
    assert printable("a\x1b[2Jb\u202e\n é") == r"a\x1b[2Jb\u202e\n é"
