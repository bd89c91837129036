import pytest

from fleetview_analysis.diagnosis.diagnose import diagnose
from fleetview_analysis.model.history import History
from fleetview_core.catalog.xids import XidTable
from fleetview_core.util.times import to_iso
from tests.rig.samples import QUERY, read

LOST = "Unable to determine the device handle for GPU 0000:5C:00.0: GPU is lost.  Reboot the system\n"
MISMATCH = "Failed to initialize NVML: Driver/library version mismatch\n"
NO_DRIVER = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n"
CAUSES = {LOST: "gpu-lost", MISMATCH: "driver-library-mismatch", NO_DRIVER: "driver-not-loaded"}
HEADER = "timestamp, index, power.draw [W]\n"


def rows(*minutes, gpus=(0, 1)):
    return "".join(f"2026/02/20 07:{minute:02}:00.000, {gpu}, 70 W\n" for minute in minutes for gpu in gpus)


def date(minute):
    return f"Fri Feb 20 07:{minute:02}:00 UTC 2026\n"


def table(minute):
    return (
        f"Fri Feb 20 07:{minute:02}:00 2026\n+---+\n| NVIDIA-SMI 535.1   Driver Version: 535.1 |\n"
        "|   0  Tesla T4   On  | 00000000:5C:00.0 Off |   0 |\n"
        "| N/A  38C  P0  26W /  70W |  2MiB / 15360MiB |  9%  Default |\n"
    )


def incidents(text):
    (facts,) = read(text).hosts.values()
    found = diagnose(History.of(facts), XidTable()).incidents
    return sorted((one.cause, to_iso(one.opened)[14:19], one.closed and to_iso(one.closed)[14:19]) for one in found)


@pytest.mark.parametrize("message", CAUSES, ids=CAUSES.values())
@pytest.mark.parametrize(
    ("log", "opened", "closed"),
    [
        (HEADER + rows(0, 1) + "{}", "02:00", None),
        (HEADER + rows(0, 1) + "{}" + rows(8, 9), "02:00", "08:00"),
        (HEADER + rows(0, 1) + "2026-02-20 07:05:00, {}", "05:00", None),
        (date(0) + "power.draw [W]\n70 W\n" + date(1) + "power.draw [W]\n70 W\n" + date(7) + "{}", "07:00", None),
        (date(7) + "{}", "07:00", None),
        (date(7) + HEADER + "{}", "07:00", None),
        (table(0) + table(1) + "{}", "01:10", None),
        (table(0) + date(3) + "{}" + table(8), "03:00", "08:00"),
    ],
    ids=range(8),
)
def test_a_failure_in_a_log_is_dated_by_the_lines_around_it(log, message, opened, closed):
    assert incidents(log.format(message)) == [(CAUSES[message], opened, closed)]
    assert not read(log.format(message)).skipped


def test_a_gpu_stays_lost_while_only_the_others_answer():
    for rest in (rows(2, gpus=[0]) + LOST + rows(3, gpus=[0]), rows(2, 3, 4, gpus=[0])):
        assert incidents(HEADER + rows(0, 1) + LOST + rest) == [("gpu-lost", "01:30", None)]


def test_a_driver_that_fails_twice_has_two_incidents():
    log = HEADER + rows(0, 1) + MISMATCH + rows(10, 11, 12, *range(13, 40)) + MISMATCH
    assert [times for _, *times in incidents(log)] == [["02:00", "10:00"], ["40:00", None]]


@pytest.mark.parametrize(
    "text",
    [
        QUERY + MISMATCH,
        "timestamp, hostname, power.draw\n2026/02/20 07:00:00, n1, 7\n2026/02/20 07:00:00, n2, 7\n" + MISMATCH,
    ],
    ids=range(2),
)
def test_a_failure_that_cannot_be_placed_is_quoted(text):
    assert [list(quotes.values()) for quotes in read(text).skipped_quotes.values()] == [[MISMATCH.strip()]]
