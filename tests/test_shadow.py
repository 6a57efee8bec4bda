"""Whatever a trial does to files, it sees its own changes and the user sees none."""

import os
import sys
import textwrap

import pytest

from whyidle.collect.launcher import prepare_probe
from whyidle.model.plan import Plan
from whyidle.tune import workspace as workspaces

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
    for number in range(100):
        (outside / "many" / str(number)).mkdir(parents=True)
    monkeypatch.chdir(project)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PLACES", f"{project}:{outside}")
    return tmp_path


@pytest.fixture(params=list(workspaces.METHODS))
def confined(request, places, monkeypatch):
    monkeypatch.setattr(workspaces, "METHODS", {request.param: ""})
    before = snapshot(places)
    places.chmod(0o311)  # It cannot be listed, like /home on a cluster.
    with workspaces.open_workspace(unprotected=True) as workspace:
        try:
            workspace.choose_method()
        except workspaces.InputError as error:
            places.chmod(0o700)
            pytest.skip(str(error))

        def run(*command):
            workspace.clear()
            plan = Plan({}, protection=workspace.protection)
            supervisor = workspace.start(command, prepare_probe(workspace.journals, 0, True, plan))
            supervisor.wait(120)
            assert supervisor.communicate()[0] == b""
            return workspace.log.read_text()

        yield run
    places.chmod(0o700)
    assert snapshot(places) == before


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
    assert "refused" in lines and lines[-1] == "done"


def test_trackers_and_uploads_are_switched_off(confined, tmp_path_factory):
    packages = tmp_path_factory.mktemp("packages")
    (packages / "wandb.py").write_text("def init(mode=None, **options):\n    print(mode)\n")
    job = f"""
        import http.server, sys, urllib.request
        sys.path.append({str(packages)!r})
        import wandb
        wandb.init(mode="online")
        server = http.server.HTTPServer(("127.0.0.1", 0), None)
        try:
            url = "http://127.0.0.1:%d/best.pt" % server.server_port
            urllib.request.urlopen(urllib.request.Request(url, b"x", method="PUT"), timeout=1)
        except OSError as error:
            print(error)
    """
    mode, refusal = confined(sys.executable, "-c", textwrap.dedent(job)).splitlines()
    assert mode == "disabled" and "may not send PUT" in refusal


def test_a_daemon_that_a_trial_starts_ends_with_it(confined):
    pid = int(confined("sh", "-c", "setsid sleep 100 & echo $!"))
    assert not os.path.exists(f"/proc/{pid}")
