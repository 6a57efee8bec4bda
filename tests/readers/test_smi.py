"""nvidia-smi's text, clean and as it arrives."""

import re
import tracemalloc

import pytest

import whyidle
from whyidle import api
from whyidle.model.errors import InputError
from whyidle.readers import smi

TABLE = """\
+-----------------------------------------------------------------------------+
| NVIDIA-SMI 525.60       Driver Version: 525.60       CUDA Version: 12.0     |
|===============================+======================+======================|
|   0  NVIDIA A10G         On   | 00000000:00:1B.0 Off |                    0 |
|  0%   51C    P0   140W / 300W |  20100MiB / 23028MiB |     64%      Default |
|                               |                      |                  N/A |
+-------------------------------+----------------------+----------------------+
|   1  NVIDIA A10G         On   | 00000000:00:1C.0 Off |                    0 |
|ERR!   30C    P0    N/A /  N/A |    400MiB / 23028MiB |      0%      Default |
+-------------------------------+----------------------+----------------------+
|   2  NVIDIA A10G         On   | 00000000:00:1D.0 Off |                   On |
| N/A   30C    P0    60W / 300W |      0MiB / 23028MiB |     N/A      Default |
|                               |                      |              Enabled |
+-------------------------------+----------------------+----------------------+
| Processes:                                                                  |
|    0   N/A  N/A      1200      G   /usr/lib/xorg/Xorg                  4MiB |
|    0   N/A  N/A      7001      C   python train.py                 20090MiB |
|    1   N/A  N/A      7001      C   python train.py                   398MiB |
+-----------------------------------------------------------------------------+
"""
CSV = """\
timestamp, name, utilization.gpu [%], memory.used [MiB], clocks_event_reasons.active
2025/03/01 10:00:00.101, NVIDIA A10G, 60 %, 900 MiB, 0x0000000000000020
2025/03/01 10:00:00.104, NVIDIA A10G, [N/A], 0 MiB, 0x0000000000000001
2025/03/01 10:00:01.105, NVIDIA A10G, 70 %, 900 MiB, 0x0000000000000020
2025/03/01 10:00:01.107, NVIDIA A10G, [N/A], 0 MiB, 0x0000000000000001
"""
DMON = """\
#Time        gpu    pwr  gtemp     sm    mem
#HH:MM:SS    Idx      W      C      %      %
 10:00:00      0    140     51     60      9
 10:00:00      1     20     30      -      -
 10:00:01      0    140     51     70      9
"""
XML = """\
<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log>
  <gpu id="00000000:00:1B.0">
    <minor_number>1</minor_number>
    <clocks_throttle_reasons>
      <clocks_throttle_reason_hw_slowdown>Active</clocks_throttle_reason_hw_slowdown>
    </clocks_throttle_reasons>
    <utilization><gpu_util>65 %</gpu_util></utilization>
  </gpu>
  <gpu id="00000000:00:1C.0">
    <utilization><gpu_util>N/A</gpu_util></utilization>
  </gpu>
</nvidia_smi_log>
"""
FORMS = {
    "table": (TABLE, [0.64, 0, None], "unused-gpu"),
    "csv": (CSV, [0.65, None], "throttled"),
    "dmon": (DMON, [0.65, None], "unknown"),
    "xml": (XML, [0.65, None], "throttled"),
}
DAMAGE = {
    "none": str.encode,
    "prose": lambda text: f"[me@box ~]$ Hi, why 3%?\n```\n{text}```\nThanks, 1, 2".encode(),
    "spaces collapsed": lambda text: re.sub(" +", " ", text).replace("+-", "±").encode(),
    "quoted": lambda text: re.sub("(?m)^", "> > ", text).encode(),
    "Markdown": lambda text: re.sub("(?m)^", "> ", text.replace("#", r"\#")).encode(),
    "hard spaces": lambda text: text.replace("  ", " \xa0").encode(),
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "double spaced": lambda text: text.replace("\n", "\n\n").encode(),
}


@pytest.fixture
def explain(tmp_path):
    def explain(*contents):
        files = [tmp_path / f"{number}.txt" for number in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return api.explain(files)

    return explain


def utilization(report):
    return [device.utilization for device in report.devices]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("form", FORMS)
def test_a_paste_reads_as_the_clean_text_does(explain, form, damage):
    text, expected, verdict = FORMS[form]
    report = explain(DAMAGE[damage](text))
    assert (utilization(report), report.verdict) == (expected, verdict)
    assert report == explain(text) and report.throughput.steps is None


def test_a_table_on_one_line_and_a_csv_from_a_spreadsheet(explain):
    assert explain(TABLE.replace("\n", " ")) == explain(TABLE)
    assert explain(CSV.replace(", ", ";")) == explain(CSV)


@pytest.mark.parametrize("form", FORMS)
def test_text_that_is_cut_anywhere_never_gives_a_wrong_figure(explain, form):
    text = FORMS[form][0]
    for end in range(1, len(text), 3):
        try:
            report = explain(text[:end])
        except InputError:
            continue
        assert set(utilization(report)[:1]) <= {None, 0.6, 0.64, 0.65}, text[:end]
        assert set(utilization(report)[1:]) <= {None, 0}, text[:end]


def test_an_idle_gpu_with_another_process_is_not_the_jobs(explain):
    assert explain(TABLE.replace("1   N/A  N/A      7001", "1   N/A  N/A      9")).findings == []


def test_processes_that_follow_each_other_in_a_log_do_not_share(explain):
    assert "shared-gpu" not in [
        f.rule for f in explain(TABLE + TABLE.replace("7001", "8")).findings
    ]


def test_a_folders_name_does_not_make_a_trainer_a_desktop(explain):
    rival = "|    0   N/A  N/A      8      C   /home/me/code/bin/python    900MiB |\n"
    assert "shared-gpu" in [finding.rule for finding in explain(TABLE + rival).findings]


def test_a_frameworks_log_line_is_no_gpu_and_a_log_outweighs_a_snapshot(explain):
    logged = "device: 0, name: GeForce GTX 980 Ti, pci bus id: 0000:01:00.0\n"
    assert explain(logged + TABLE) == explain(TABLE)
    assert utilization(explain(TABLE, DMON)) == [0.65, None]


def test_a_fast_log_of_one_gpu_is_one_gpu(explain):
    rows = [f"2025/03/01 10:00:{n / 20:06.3f}, {n % 2 * 80} %" for n in range(100)]
    assert utilization(explain("\n".join(["timestamp, utilization.gpu [%]", *rows]))) == [0.4]


def test_top_in_another_file_shows_a_wait_for_the_disk(explain):
    top = "%Cpu(s):  3,1 us,  1,0 sy,  0,0 ni, 55,9 id, 40,0 wa,  0,0 hi"
    report = explain(DMON, top)
    assert report.verdict == "slow-storage" and "40.0%" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('<!DOCTYPE x [<!ENTITY a SYSTEM "/etc/hostname">]>' + XML, "entities"),
        (CSV.partition("\n")[2], "no header"),
        ("==============NVSMI LOG==============", "-q -x"),
        ("NVIDIA-SMI has failed because it couldn't communicate", "whyidle check"),
        ("Dear forum", "not a PyTorch profiler trace"),
    ],
)
def test_other_forms_name_the_one_to_use(explain, text, words):
    with pytest.raises(InputError, match=words):
        explain(text)


def test_text_past_the_limit_is_refused(explain, monkeypatch):
    monkeypatch.setattr(smi, "LARGEST_BYTES", 100)
    with pytest.raises(InputError, match="too large"):
        explain(TABLE)


def test_the_forum_pastes(corpus):
    eight = api.explain([corpus / "pastes/m40_seven_of_eight_idle.txt"])
    assert eight.verdict == "unused-gpu"
    assert eight.findings[0].devices == [f"cuda:{n}" for n in range(1, 8)]
    notes = " ".join(api.explain([corpus / "pastes/rtx2070_with_log_iostat_and_top.txt"]).notes)
    for words in ("top shows no I/O wait", "one busy core may still", "average since boot"):
        assert words in notes
    (shared,) = api.explain([corpus / "pastes/rtx2080_two_python_processes.txt"]).findings
    assert "two compute processes" in shared.message and shared.evidence["pids"] == "13452, 30650"


def reference(file):
    """Each reading of utilisation in a clean file, by the plainest means; None if it has none."""
    text = file.read_text(encoding="utf-8")
    lines = text.splitlines()
    if file.parent.name == "table":
        return re.findall(r"MiB \| +(\d+%|N/A) +\w", text.partition("MIG devices")[0])
    if file.parent.name == "xml":
        return re.findall(r"<gpu_util>(.*?)<", text)
    if file.parent.name == "dmon":
        return [line.split()[lines[0].split().index("sm") - 1] for line in lines if line[0] != "#"]
    columns = [n for n, name in enumerate(lines[0].split(",")) if "utilization.gpu" in name]
    return [line.split(",")[columns[0]] for line in lines[1:]] if columns else None


def test_every_corpus_file_is_read_right_or_refused(corpus):
    files = sorted((corpus / "smi").glob("*/*"))
    assert files
    for file in files:
        if (cells := reference(file)) is None:
            with pytest.raises(InputError, match="nvidia-smi"):
                api.explain([file])
            continue
        found = utilization(api.explain([file]))
        for gpu, share in enumerate(found):
            numbers = [int(n) for n in re.findall(r"\d+", " ".join(cells[gpu :: len(found)]))]
            expected = (
                pytest.approx(sum(numbers) / len(numbers) / 100, abs=1e-4) if numbers else None
            )
            assert share == expected, file


def test_a_long_log_is_read_across_its_blocks_in_little_memory(tmp_path):
    log = tmp_path / "log.csv"
    rows = (f"{n % 2}, Tesla T4, {n // 2 % 2 * 50 + n % 2} %, 900 MiB\n" for n in range(300_000))
    log.write_text("index, name, utilization.gpu [%], memory.used [MiB]\n" + "".join(rows))
    tracemalloc.start()
    report = whyidle.explain(log)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    read = [(each.utilization, each.sensors.readings) for each in report.devices]
    assert read == [(0.25, 150_000), (0.26, 150_000)] and peak_bytes < 6 * log.stat().st_size


def test_a_log_that_was_split_is_read_whole(tmp_path):
    first, second = tmp_path / "log.1", tmp_path / "log.2"
    first.write_text("index, utilization.gpu [%]\n" + "0, 100 %\n" * 10)
    second.write_text("0, 0 %\n" * 30)
    (device,) = whyidle.explain(first, second).devices
    assert (device.utilization, device.sensors.readings) == (0.25, 40)


def pasted(tmp_path, text):
    (tmp_path / "paste.txt").write_text(text)
    return api.explain([tmp_path / "paste.txt"])


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ("[0] Tesla T4 | 41°C,  12 % |  900 / 15360 MB | me(880M)", [(0.12, 900, None)]),
        (
            "> \x1b[36m[1]\x1b(B\x1b[m GeForce RTX 3090 | 60'C,  35 %,  80 %,  210 / 350 W | 9 / "
            "99 MB |",
            [(0.8, 9, 210)],
        ),
        (
            "GPU  Temp  AvgPwr  SCLK  MCLK  Fan  Perf  PwrCap  VRAM%  GPU%\n"
            "0  30.0c  35.0W  800Mhz  1600Mhz  0%  auto  300.0W  40%  7%",
            [(0.07, None, 35)],
        ),
        (
            "Device  Node  IDs  Temp  Power  Partitions  SCLK  MCLK  Fan  Perf  PwrCap  VRAM%  "
            "GPU%\n        (DID, GUID)  (Junction)  (Socket)  (Mem, Compute, ID)\n0  2  0x74a1, "
            "28851  41.0°C  140.0W  NPS1, SPX, 0  132Mhz  900Mhz  0%  auto  750.0W  0%  9%",
            [(0.09, None, 140)],
        ),
    ],
)
def test_gpustat_and_rocm_smi(tmp_path, text, readings):
    devices = pasted(tmp_path, text).devices
    assert [
        (n.utilization, n.sensors.memory_used_mib, n.sensors.power_w) for n in devices
    ] == readings


@pytest.mark.parametrize(
    ("power_w", "percent", "held_mib", "verdict"),
    [
        (60, 100, 9000, "hang"),
        (250, 100, 9000, "unknown"),
        (60, 0, 40, "not-on-gpu"),
        (60, 0, 900, "unknown"),
    ],
)
def test_idle_power_and_too_little_memory(tmp_path, power_w, percent, held_mib, verdict):
    text = f"""
        |   0  NVIDIA A100  On  | 00000000:11:00.0 Off |   0 |
        | N/A   45C    P0    {power_w}W / 300W |  {held_mib}MiB / 16130MiB |  {percent}%  Default |
        |    0      4242      C   python3      {held_mib}MiB |
    """
    assert pasted(tmp_path, text).verdict == verdict
