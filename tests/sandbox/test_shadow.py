"""Whatever a trial does to files, it sees its own changes and the user sees none."""

import contextlib
import os
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np
import pytest
from conftest import kernel_offers

from whyidle.collect.launcher import prepare_probe
from whyidle.model.plan import Plan
from whyidle.probe.protect.hosts import parse_endpoint
from whyidle.sandbox import workspace as workspaces

PYTHON_HAVOC = """
import glob, os, pathlib, shutil, sqlite3.dbapi2, sys, tempfile, pickle
project, outside = map(pathlib.Path, os.environ["PLACES"].split(":"))
for base in (pathlib.Path("."), project / "nested", outside):
    assert not (base / "out").is_symlink() and not (base / "large.bin").is_symlink()
    found = sorted(str(p.relative_to(base)) for p in (base / "out").rglob("*.txt"))
    assert found == ["out/deep/b.txt", "out/log.txt"], found
    assert (base / "latest/../log.txt").read_text() == "log"
    assert len(list(os.walk(str(base / "out")))) == 2
    with open(str(base / "out/log.txt"), "a") as log:
        log.write(" more")
        assert log.name == str(base / "out/log.txt")
    assert (base / "out/log.txt").read_text() == "log more"
    (base / "latest/b.txt").write_text("through a link")
    assert (base / "out/deep/b.txt").read_text() == "through a link"
    (base / "draft").write_text("new")
    os.replace(str(base / "draft"), str(base / "best.pt"))
    assert (base / "best.pt").read_text() == "new"
    with open(str(base / "large.bin"), "r+b") as large:
        large.write(b"edited")
    assert (base / "large.bin").stat().st_size == 5 * 2**20
    os.chmod(str(base / "large.bin"), 0o400)
    os.rename(str(base / "other"), str(base / "moved"))
    assert (base / "moved/c.txt").read_text() == "c" and not (base / "other").exists()
    shutil.rmtree(str(base / "out"))
    assert not glob.glob(str(base / "out*"))
    os.makedirs(str(base / "out/again"))
    shutil.copy(str(base / "best.pt"), str(base / "out/again"))
    with sqlite3.dbapi2.connect(str(base / "runs.db")) as database:
        database.execute("create table runs (loss)")
pathlib.Path("~/history").expanduser().write_text("x")
assert tempfile.TemporaryFile().write(b"x") and pickle.loads(pickle.dumps(open)) is open
print("done")
"""

SHELL_HAVOC = """
set -e
echo new > best.pt; rm -rf out; mkdir -p out/again; echo x >> other/c.txt; mv other/c.txt d.txt
echo spoilt > "${PLACES#*:}/best.pt" || echo refused
rm -f "${PLACES%:*}/nested/best.pt" || true
chmod -R 0777 "${PLACES#*:}/out" || true; touch "${PLACES#*:}/large.bin" || true
echo done
"""


def snapshot(folder):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


@pytest.fixture
def places(tmp_path, monkeypatch):
    project, outside, home = tmp_path / "a project, odd", tmp_path / "outside", tmp_path / "home"
    for base in (project, project / "nested", outside):
        (base / "out/deep").mkdir(parents=True)
        (base / "other").mkdir()
        files = {"best.pt": "best", "out/log.txt": "log", "out/deep/b.txt": "b", "other/c.txt": "c"}
        for name, text in files.items():
            (base / name).write_text(text)
        (base / "large.bin").write_bytes(bytes(5 * 2**20))
        (base / "latest").symlink_to(base / "out/deep" if base == outside else "out/deep")
    home.mkdir()
    (outside / "checkpoints/last").mkdir(parents=True)
    (outside / "checkpoints/last/state.txt").write_text("old")
    (project / "checkpoints").symlink_to(outside / "checkpoints")
    for number in range(100):
        (outside / "many" / str(number)).mkdir(parents=True)
    monkeypatch.chdir(project)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PLACES", f"{project}:{outside}")
    return tmp_path


@contextlib.contextmanager
def confinement(method, places, monkeypatch, allowed=()):
    if not kernel_offers(method):
        pytest.skip(f"this kernel does not offer {method}")
    monkeypatch.setattr(workspaces, "METHODS", {method: ""})
    before = snapshot(places)
    places.chmod(0o311)  # It cannot be listed, like /home on a cluster.
    with workspaces.open_workspace(list(map(parse_endpoint, allowed))) as workspace:
        workspace.choose_method([])

        def run(*command):
            workspace.clear()
            plan = Plan({}, protection=workspace.protection)
            supervisor = workspace.start(command, prepare_probe(workspace.journals, 0, True, plan))
            supervisor.wait(120)
            assert supervisor.communicate()[0] == b""
            return workspace.log.read_text()

        run.incidents = workspace.incidents
        yield run
    places.chmod(0o700)
    assert snapshot(places) == before


@pytest.fixture(params=list(workspaces.METHODS))
def confined(request, places, monkeypatch):
    with confinement(request.param, places, monkeypatch) as run:
        run.method = request.param
        yield run


def test_python_sees_its_own_changes_and_each_trial_starts_afresh(confined):
    for _ in range(2):
        assert confined(sys.executable, "-c", PYTHON_HAVOC) == "done\n"


def test_the_oldest_python_too(confined, oldest_python):
    assert confined(oldest_python, "-c", PYTHON_HAVOC) == "done\n"


def test_ranks_that_make_the_same_folders_do_not_collide(confined):
    job = """
import os
outside = os.environ["PLACES"].split(":")[1]
os.fork(), os.fork()
for n in range(100):
    os.makedirs(f"{outside}/many/{n}/new", exist_ok=True)
while True:
    try:
        os.wait()
    except ChildProcessError:
        break
"""
    assert confined(sys.executable, "-c", job) == ""


def test_other_programs_are_diverted_or_refused(confined):
    lines = confined("sh", "-c", SHELL_HAVOC).splitlines()
    assert lines[-1] == "done" and ("refused" in lines or confined.method == "overlay")


ROTATING = """
import os, shutil
shutil.rmtree("checkpoints/last")
os.makedirs("checkpoints/last")
with open("checkpoints/last/new.txt", "w") as file:
    file.write("new")
print(os.listdir("checkpoints/last"), os.listdir(os.path.realpath("checkpoints/last")))
"""


def test_checkpoints_rotate_in_a_folder_that_links_elsewhere(confined):
    assert confined(sys.executable, "-c", ROTATING) == "['new.txt'] ['new.txt']\n"


def test_the_same_where_only_the_project_can_be_overlaid(places, monkeypatch):
    monkeypatch.setattr(workspaces.overlays, "choose", lambda project, *_: [str(project)])
    with confinement("overlay", places, monkeypatch) as run:
        assert run(sys.executable, "-c", ROTATING) == "['new.txt'] ['new.txt']\n"


def test_arrow_reads_and_writes_outside_the_project(confined):
    job = """
        import os, pyarrow as pa, pyarrow.fs, pyarrow.parquet as pq
        outside = os.environ["PLACES"].split(":")[1]
        assert pa.memory_map(outside + "/best.pt").read() == b"best"
        for name in ("best.pt", "new.parquet"):
            pq.write_table(pa.table({"x": [1]}), f"{outside}/{name}")
            assert pq.read_table(f"{outside}/{name}").num_rows == 1
        files, folder = pa.fs.FileSystem.from_uri(outside + "/results")
        files.create_dir(folder + "/run")
        files.open_output_stream(folder + "/run/state").close()
        print(os.listdir(outside + "/results/run"))
    """
    assert confined(sys.executable, "-c", textwrap.dedent(job)) == "['state']\n"


SHARED_MEMORY_HAVOC = """
import glob, multiprocessing.shared_memory, os, subprocess, sys, numpy as np
folder, single = sys.argv[1:]
np.load(folder + "/labels.npy", mmap_mode="r+")[:] = 0
os.remove(folder + "/best.pt")
open(folder + "/new.pt", "w").close()
print(sorted(os.listdir(folder)), np.load(folder + "/labels.npy").sum())
havoc = "echo x > $1; chmod 0 $1; mv $1 $1.old; rm -rf $0; echo own > $0.own"
subprocess.run(["sh", "-c", havoc, folder, single], stderr=subprocess.DEVNULL)
segment = multiprocessing.shared_memory.SharedMemory(create=True, size=9)
print(open(folder + ".own").read().strip(), os.path.exists("/dev/shm/" + segment.name))
segment.unlink()
"""


def test_files_in_shared_memory_are_protected_and_a_trials_own_end_with_it(confined):
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        tempfile.NamedTemporaryFile(dir="/dev/shm") as single,
    ):
        np.save(f"{folder}/labels.npy", np.ones(9))
        Path(folder, "best.pt").write_text("best")
        before = snapshot(Path(folder)), os.stat(single.name)
        said = confined(sys.executable, "-c", SHARED_MEMORY_HAVOC, folder, single.name)
        assert said == "['labels.npy', 'new.pt'] 0.0\nown True\n"
        assert (snapshot(Path(folder)), os.stat(single.name)) == before
        assert not os.path.exists(f"{folder}.own")


def test_a_download_lasts_for_the_tuning(confined):
    job = "mkdir -p ~/.cache/models; ls ~/.cache/models; touch ~/.cache/models/weights"
    assert [confined("sh", "-c", job) for _ in range(2)] == ["", "weights\n"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to another group")
def test_a_folder_of_another_group_is_not_overlaid_without_privilege(places):
    project = Path.cwd()
    assert any(map(project.is_relative_to, workspaces.overlays.choose(project, [], False)))
    os.chown(project / "out", -1, 12345)
    assert not any(map(project.is_relative_to, workspaces.overlays.choose(project, [], False)))


def test_a_daemon_that_a_trial_starts_ends_with_it(confined):
    pid = int(confined("sh", "-c", "setsid sleep 100 & echo $!"))
    assert not os.path.exists(f"/proc/{pid}")
