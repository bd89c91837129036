import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import SECOND, from_iso, parse_zone
from tests.rig.samples import CSV, QUERY, UUID, XML, read

AT = from_iso("2026-02-20T07:04:05Z")
CSV_VALUES = [
    ("0", AT, {"temperature": 61, "power": 612_350, "memory_used": 2**30}),
    ("1", AT, {"temperature": 58, "memory_used": 0}),
]


def rows(content, **hints):
    return [(r.gpu, r.at, r.values) for facts in read(content, **hints).hosts.values() for r in facts.readings]


@pytest.mark.parametrize(
    "content",
    [
        QUERY,
        XML,
        "\n".join(map(str.strip, QUERY.splitlines())),
        "Any idea?\n$ nvidia-smi -q\n" + QUERY.replace("\n", "\n> "),
    ],
)
def test_text_and_xml_give_the_same_facts(content):
    (facts,) = read(content).hosts.values()
    assert [(gpu.id, gpu.pci, gpu.index, gpu.model) for gpu in facts.gpus] == [
        (UUID, "0000:3b:00.0", 0, "NVIDIA A100-SXM4-80GB")
    ]
    values = {"memory_used": 2**30, "power": 71_250, "pcie_width": 8, "pcie_max_width": 16, "clock_reasons": 0x84}
    assert rows(content) == [
        (UUID, AT, values | {"ecc_corrected": 7, "ecc_uncorrected": 3, "ecc_uncorrected_lifetime": 9})
    ]
    assert [snapshot.body for snapshot in facts.snapshots] == [
        {"driver.version": "550.90.07", "gpu.count": "1"},
        {"gpu.vbios": "92.00.9E.00.01"},
        {"fan": "unsupported", "temperature": "failed"},
    ]


def test_masked_uuids_do_not_merge_gpus():
    second = QUERY[QUERY.index("GPU 0000") :].replace("3B:00", "5C:00")
    assert [row[0] for row in rows(QUERY + second)] == [UUID, "0000:5c:00.0"]
    assert [row[0] for row in rows((QUERY + second).replace(UUID, "GPU-xxxxxxxx-xxxx"))] == [
        "0000:3b:00.0",
        "0000:5c:00.0",
    ]


def test_cut_xml_keeps_the_whole_gpus_and_says_so():
    recording = read(XML.replace("</nvidia_smi_log>", '<gpu id="00000000:5C:00.0"><uu'))
    assert len(recording.hosts["imported"].readings) == 1
    assert any("cut short" in note for note in recording.notes)


def test_the_default_table():
    table = """Fri Feb 20 07:04:05 2026
+---------------------------------------------------------------------------+
| NVIDIA-SMI 535.1        Driver Version: 535.1        CUDA Version: 12.2   |
|   2  Tesla T4             On  | 00000000:00:1E.0 Off |                  4 |
| N/A   38C    P0    26W /  70W |   2048MiB / 15360MiB |     9%     Default |
"""
    values = {
        "utilization": 9,
        "memory_used": 2**31,
        "memory_total": 15 * 2**30,
        "power": 26_000,
        "power_limit": 70_000,
    }
    assert rows(table) == [
        (
            "0000:00:1e.0",
            AT,
            values | {"temperature": 38, "performance_state": 0, "ecc_uncorrected": 4, "compute_mode": 0},
        )
    ]


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        gzip.compress(CSV.encode()),
        CSV.replace("\n", "\r\n").encode("utf-16"),
        CSV.encode("utf-16-le"),
        CSV.replace(" W,", ",").replace(" MiB\n", "\n"),
        CSV.replace(", ", "\t"),
        CSV.replace(", ", ";").replace("612.35", "612,35").replace("1024", "1.024"),
        CSV.replace("1024 MiB", '"1,024 MiB"'),
        "$ nvidia-smi --query-gpu=timestamp,index,temperature.gpu,power.draw,memory.used --format=csv\n" + CSV,
        "GPU power log\n\n" + CSV + ",,,,\n" + CSV.splitlines()[0],
        CSV.replace("2026/02/20 07:04:05.000", "2/20/2026 7:04:05 AM"),
        CSV.replace("2026/02/20 07:04:05.000", "20.02.2026 07:04:05"),
        CSV.replace("2026/02/20 07:04:05.000", "1771571045000"),
        "Time,GPU,GPU Temp (°C),power_mw,memUsed_GiB\n1771571045,0,61,612350,1\n1771571045,1,58,,0\n".encode("cp1252"),
    ],
)
def test_a_csv_however_it_was_saved(content):
    assert rows(content) == CSV_VALUES


def test_a_headerless_csv_needs_its_columns_named():
    body = CSV.split("\n", 1)[1]
    with pytest.raises(FleetviewError, match=r"5 columns .* --columns"):
        read(body)
    with pytest.raises(FleetviewError, match="names 2 columns and its rows have 5"):
        read(body, columns=("timestamp", "power.draw"))
    assert rows(body, columns=("timestamp", "index", "temperature.gpu", "power.draw", "memory.used")) == CSV_VALUES


def test_an_ambiguous_date_is_not_guessed():
    text = CSV.replace("2026/02/20", "01/02/2026")
    with pytest.raises(FleetviewError, match=r"line 2: .* --date-order"):
        read(text)
    assert rows(text, date_order="dmy")[0][1] == from_iso("2026-02-01T07:04:05Z")


def test_a_csv_without_times_needs_an_interval():
    text = "index, power.draw [W]\n0, 1 W\n1, 2 W\n0, 3 W\n1, 4 W\n"
    with pytest.raises(FleetviewError, match="--interval"):
        read(text)
    assert [at - AT for _, at, _ in rows(text, interval=5 * SECOND, start=AT)] == [0, 0, 5 * SECOND, 5 * SECOND]


def test_gpus_without_an_index_are_told_apart_by_their_bursts():
    text = "timestamp, power.draw [W]\n" + "".join(
        f"2026/02/20 07:04:0{s}.00{g + 1}, {g} W\n" for s in range(6) for g in range(3)
    )
    assert {(gpu, values["power"]) for gpu, _, values in rows(text)} == {("0", 0), ("1", 1000), ("2", 2000)}


def test_the_hour_that_repeats_in_autumn_is_kept():
    text = "timestamp, power.draw\n" + "".join(
        f"2025/10/26 {t}:00, 1\n" for t in ("02:10", "02:50", "02:10", "02:50", "03:10")
    )
    moments = [at for _, at, _ in rows(text, zone=parse_zone("Europe/Berlin"))]
    assert [(at - moments[0]) // (60 * SECOND) for at in moments] == [0, 40, 60, 100, 120]


def test_ecc_errors_logged_by_location_are_not_lost():
    header = "index, ecc.errors.uncorrected.volatile.dram, ecc.errors.uncorrected.volatile.sram\n"
    assert [values for _, _, values in rows(header + "0, 0, 4\n1, 2, [N/A]")] == [
        {"ecc_uncorrected": 4},
        {"ecc_uncorrected": 2},
    ]


def test_torn_lines_are_skipped_and_counted():
    recording = read(CSV + " W, 3 MiB\n")
    assert dict(recording.skipped) == {"the wrong number of columns": 1}
    assert list(recording.first_skipped_line.values()) == [4]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "empty"),
        (b"Dear team,\nthe power was off.", "not recognised"),
        (b"PK\x03\x04[Content_Types].xml", "spreadsheet"),
        (bytes(range(256)) * 4, "binary"),
        (gzip.compress(CSV.encode())[:-20], "cut short"),
        (gzip.compress(b"x" * 2**21), "limit of 1 MiB"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_says_why(content, complaint):
    with pytest.raises(FleetviewError, match=complaint):
        read(content)


@given(st.sampled_from([QUERY, XML, CSV]), st.data())
def test_a_damaged_file_is_read_or_refused_but_never_crashes(text, data):
    start = data.draw(st.integers(0, len(text)))
    text = (
        text[:start]
        + data.draw(st.text('019:<>/,.;"e-\n²', max_size=8))
        + text[start + data.draw(st.integers(0, 30)) :]
    )
    try:
        assert read(text).formats
    except FleetviewError as error:
        assert str(error)
