import bz2
import gzip
import io
import lzma

import pytest

from fleetview_core.parsers import files
from fleetview_core.util.errors import FleetviewError
from tests.rig.samples import XID, read, tarred, zipped


@pytest.mark.parametrize(
    "pack",
    [
        lzma.compress,
        bz2.compress,
        lambda data: zipped(a=gzip.compress(data)),
        lambda data: lzma.compress(tarred(a=data)),
    ],
)
def test_packed_files_open_within_the_limit_and_damage_is_named(pack):
    assert files.read_stream(io.BytesIO(pack(XID.encode())), 2**20) == XID
    with pytest.raises(FleetviewError, match="limit of 1 MiB"):
        files.read_stream(io.BytesIO(pack(b"x" * 2**21)), 2**20)
    with pytest.raises(FleetviewError, match="cut short or damaged"):
        files.read_stream(io.BytesIO(pack(XID.encode())[:-30]), 2**20)


@pytest.mark.parametrize("damage", [b"usb 1-1: Product: \x90\xe9\n", b"\0" * 300])
def test_stray_bytes_in_a_log_cost_no_line(damage):
    line = f"[5.000000] {XID}\n".encode()
    (facts,) = read(line + damage + line.replace(b"[5.", b"[95.")).hosts.values()
    assert [event.message for event in facts.events] == [XID, XID]


def test_a_month_whose_accent_is_a_character_of_its_own():
    logs = (f"{month} 09 07:04:05 n1 kernel: {XID}" for month in ("Feb", "fe\u0301vr."))
    assert len({read(log).hosts["n1"].events[0].at for log in logs}) == 1


def test_valid_utf_8_with_an_unusual_character_stays_utf_8():
    text = "x[/y]\u202e RuntimeError: CUDA out of memory."
    assert files.decode(text.encode()) == text
