"""Files as they really reach an operator. Those in tests/misread are made up, and fail the way that public ones did."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from pathlib import Path

import pytest

from fleetview_analysis.diagnosis.diagnose import diagnose
from fleetview_analysis.model.history import History
from fleetview_analysis.oneshot import doctor
from fleetview_core.catalog.xids import XidTable
from fleetview_core.config import settings
from fleetview_core.parsers import dates, documents, files
from fleetview_core.parsers.paste import paste
from fleetview_core.parsers.recording import Hints
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError

MISREAD = Path(__file__).parents[1] / "misread"
SAVED = times.from_iso("2024-12-01T00:00:00Z")
XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=0, GPU has fallen off the bus."
BOOT = "Linux version 5.15.0 (build@builder)"


def text_of(source):
    return source if "\n" in source else files.read_text(MISREAD / source, 2**20)


def host_in(source, **hints):
    (facts,) = documents.read(text_of(source), Hints(SAVED, **hints)).hosts.values()
    return facts


def still_open(source):
    episodes = diagnose(History.of(host_in(source), imported=True), XidTable()).episodes
    return [(one.cause, one.severity) for one in episodes if one.closed is None]


def judged(source):
    return doctor.judge(paste.read(text_of(source), SAVED), XidTable())


def moments(facts):
    return [times.to_iso(at)[:19] for at in sorted({reading.at for reading in facts.readings})]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("bugreport-no-driver-quiet-dmesg.log", "driver-not-loaded"),
        ("bugreport-old-failure-wording.log", "driver-not-loaded"),
        ("journal-clock-steps-back.log", "gpu-lost"),
        ("homemade-columns.csv", "hw-slowdown"),
    ],
)
def test_doctor_and_import_find_the_same_open_fault(name, cause):
    assert still_open(name) == [(cause, "critical")]
    assert ([one["cause"] for one in judged(name)["findings"]], judged(name)["notes"]) == ([cause], [])


def test_a_fault_that_the_same_report_shows_mended_is_a_note():
    result = judged("bugreport-mismatch-long-mended.log")
    assert (result["verdict"], "2024-02-06" in result["notes"][0]) == ("healthy", True)


def test_a_slowdown_is_told_by_its_reason_and_temperature():
    assert judged("homemade-columns.csv")["findings"][0]["evidence"] == ["Slowed by thermal protection, at 87 °C"]


@pytest.mark.parametrize(
    ("language", "at"), [("zh", "2021-05-17T01:00:00"), ("de", "2021-05-18T12:30:00"), ("tr", "2021-06-17T06:00:00")]
)
def test_a_bug_reports_date_in_its_own_language_dates_its_logs(language, at):
    assert times.to_iso(host_in(f"bugreport-date-{language}.log").events[-1].at)[:19] == at


@pytest.mark.parametrize(
    "text",
    [
        "Di 18. Mai 14:30:00 CEST 2021",
        "mar. 18 mai 2021 14:30:00 CEST",
        "mar 18 mag 2021, 14:30:00, CEST",
        "ter 18 mai 2021 09:30:00 -03",
        "Вт 18 мая 2021 15:30:00 MSK",
        "Út 18. května 2021, 14:30:00 CEST",
        "ti 18.5.2021 15.30.00 +0300",
        "2021. máj. 18., kedd, 14:30:00 CEST",
        "2021年  5月 18日 火曜日 21:30:00 JST",
        "2021. 05. 18. (화) 21:30:00 KST",
        "西元2021年05月18日 (週二) 20時30分00秒 CST",
        "Tue 18 May 2021 08:30:00 AM EDT",
        "Sal 18 May 2021 03:30:00 ÖS +03",
    ],
)
def test_what_date_prints(text):
    assert times.to_iso(times.from_datetime(dates.parse_in_any_language(text)))[:19] == "2021-05-18T12:30:00"


def test_a_report_in_an_unknown_language_is_dated_by_nvidia_smi():
    text = text_of("bugreport-date-zh.log").replace("2021年 05月 18日 星期二", "อ. 18 พ.ค. 2564")
    assert times.to_iso(host_in(text).events[-1].at)[:10] == "2021-05-17"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([f"12 17:00:00 n kernel: {XID}", f"12 09:10:00 n kernel: {BOOT}"], []),
        # Two logs that were joined newest first, and one that was pasted twice.
        ([f"14 09:00:00 n kernel: {BOOT}", f"12 09:10:00 n kernel: {XID}"], []),
        ([f"12 09:00:00 n kernel: {XID}", f"12 09:10:00 n kernel: {BOOT}"] * 2, []),
        ([f"20 09:00:00 n kernel: [ 0.000000] {BOOT}", f"12 09:10:00 n kernel: [ 99.000000] {XID}"], ["gpu-lost"]),
    ],
)
def test_the_order_of_lines_outranks_their_times(lines, expected):
    assert [cause for cause, _ in still_open("".join(f"Mar {line}\n" for line in lines))] == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: text.replace("Tue Mar 12 ", "2024-03-12T").replace(" UTC 2024", "+00:00"),
        lambda text: text.replace("Tue Mar 12", "=== Di 12. Mär").replace("2024", "2024 ==="),
        lambda text: text[:70] + text[70:].replace("utilization.gpu [%], memory.used [MiB]\n", ""),
    ],
)
def test_a_cron_job_that_prints_the_date_and_then_a_csv(change):
    facts = host_in(change(text_of("cron-date-then-csv.log")))
    assert (len(facts.gpus), len(facts.readings)) == (4, 12)
    assert moments(facts) == [f"2024-03-12T09:{minute}0:01" for minute in range(3)]


def test_home_made_columns():
    recording = documents.read(text_of("homemade-columns.csv"), Hints(SAVED))
    (facts,) = recording.hosts.values()
    assert (facts.gpus[0].model, facts.readings[0].values["energy"]) == ("NVIDIA H100 80GB HBM3", 5_000_000)
    assert recording.notes == ["Columns not used: stage, sm_busy, tensor_busy, dram_busy."]
    values = host_in("homemade-power-used.csv").readings[2].values
    assert (values["power"], values["power_limit"], values["memory_total"]) == (182_000, 250_000, 11_019 << 20)


@pytest.mark.parametrize("title", ["elapsed_sec", "time", "t (s)", "Elapsed Time"])
def test_time_that_counts_from_the_start_of_a_run(title):
    facts = host_in(text_of("elapsed-seconds.csv").replace("elapsed_sec", title), start=SAVED)
    assert [reading.at - SAVED for reading in facts.readings] == [0, 500_000, 2_000_000]


def test_rows_that_are_wider_than_their_header():
    assert [one.values["temperature"] for one in host_in("extra-leading-time.csv").readings] == [50, 51, 52]
    assert moments(host_in("temp_c,power_w\n2024-03-12 09:00:00,50,61.5\n")) == ["2024-03-12T09:00:00"]
    with pytest.raises(FleetviewError, match=r"header of 2 columns.*Its rows have 3.*--columns"):
        host_in("temp_c,power_w\n1,50,61.5\n")


@pytest.mark.parametrize(
    ("name", "tool"), [("gpustat.txt", "gpustat"), ("watch-screen-codes.log", "`watch`"), ("wandb-events.jsonl", "W&B")]
)
def test_another_tools_output_is_named_with_what_to_capture_instead(name, tool):
    with pytest.raises(FleetviewError, match=f"{tool}.*nvidia-smi --query-gpu.* -l "):
        host_in(name)


def zipped(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(**members):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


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


def test_each_file_of_an_archive_is_imported_by_itself(served, tmp_path):
    logs = {f"{host}/dmesg.txt": f"[ 5.000000] {XID}\n".encode() for host in ("n1", "n2")}
    (tmp_path / "ticket.zip").write_bytes(zipped(**logs, **{"photo.png": b"\x89PNG\1\2\3", "__MACOSX/._x": b"\0"}))
    done = served.command("import", tmp_path / "ticket.zip")
    assert (done.exit_code, "Passed over 1 file" in done.output) == (0, True)
    assert sorted(one["hosts"][0] for one in served.incidents()) == ["n1-dmesg", "n2-dmesg"]


def test_settings_and_secrets_keep_every_character(tmp_path):
    secret = "pa’ss\u00a0“w‐rd”"
    (tmp_path / "secret").write_text(secret, "utf-8-sig")
    (tmp_path / "s.toml").write_text(f'[notify.a]\nurl\u00a0= "{secret}" # it’s\n[notify.b]\nurl = ‘pa’ss’\n', "utf-8")
    loaded = settings.load(file=str(tmp_path / "s.toml"), environment={})
    assert (loaded.notify["a"].url, loaded.notify["b"].url) == (secret, "pa’ss")
    assert files.read_exactly(tmp_path / "secret", 100) == secret


@pytest.mark.parametrize("proof", ["Is CUDA available: True", "tensor([1.], device='cuda:0')"])
@pytest.mark.parametrize(
    "error",
    [
        "KeyError: 'input_ids'",
        "Segmentation fault (core dumped)",
        "torch.distributed.DistBackendError: something new went wrong",
        "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2024-03-12T09:00:00 ***",
        "n1:12:34 [0] transport/net_ib.cc:1295 NCCL WARN NET/IB : Got completion from peer with error 12",
        "train.sh: line 3: 4711 Killed python train.py",
        "Traceback (most recent call last):",
    ],
)
def test_an_error_that_doctor_cannot_explain_forbids_healthy_and_is_quoted(proof, error):
    assert judged(f"{proof}\nstep 1\n")["verdict"] == "healthy"
    result = judged(f"{proof}\nstep 1\n{error}\n")
    assert (result["verdict"], result["notes"]) == ("unknown", [f"fleetview cannot explain this error: {error}"])


@pytest.mark.parametrize(
    "text",
    [
        "time,temp_c,power_w,\n" + "".join(f"2024-03-12 09:00:0{n},2024/03/12 09:00:0{n}, 50, 61.5,\n" for n in (0, 1)),
        "elapsed_sec,temp_c,power_w\n0E-01,50,61.5\n1e+00,50,61.5\n",
    ],
)
def test_a_trailing_separator_and_an_exponent_shift_nothing(text):
    (facts,) = documents.read(text, Hints(times.now())).hosts.values()
    assert [one.values for one in facts.readings] == [{"temperature": 50, "power": 61_500}] * 2
    assert facts.readings[1].at - facts.readings[0].at == times.SECOND
