"""Whatever a trial does to files, it sees its own changes and the user sees none."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from conftest import kernel_offers

from whyidle.collect.launcher import prepare_probe
from whyidle.model.plan import Plan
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
def confinement(method, places, monkeypatch):
    if not kernel_offers(method):
        pytest.skip(f"this kernel does not offer {method}")
    monkeypatch.setattr(workspaces, "METHODS", {method: ""})
    before = snapshot(places)
    places.chmod(0o311)  # It cannot be listed, like /home on a cluster.
    with workspaces.open_workspace(["allowed.localhost"]) as workspace:
        workspace.choose_method([])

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


@pytest.fixture(params=list(workspaces.METHODS))
def confined(request, places, monkeypatch):
    with confinement(request.param, places, monkeypatch) as run:
        run.method = request.param
        yield run


@pytest.fixture
def with_landlock(places, monkeypatch):
    """For what does not depend on the method. This is the one that most containers allow."""
    with confinement("landlock", places, monkeypatch) as run:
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


def test_sockets_fit_in_tmpdir_and_those_of_services_can_be_reached(confined):
    job = """
        import os, socket, sys, tempfile
        folder = os.path.join(tempfile.gettempdir(), os.urandom(30).hex())  # As long as Ray's.
        os.mkdir(folder)
        socket.socket(socket.AF_UNIX).bind(folder + "/plasma_store")
        socket.socket(socket.AF_UNIX).connect(sys.argv[1])
    """
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as service:
        service.bind(f"{folder}/service")
        service.listen()
        assert confined(sys.executable, "-c", textwrap.dedent(job), f"{folder}/service") == ""


def test_a_download_lasts_for_the_tuning(confined):
    job = "mkdir -p ~/.cache/models; ls ~/.cache/models; touch ~/.cache/models/weights"
    assert [confined("sh", "-c", job) for _ in range(2)] == ["", "weights\n"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to another group")
def test_a_folder_of_another_group_is_not_overlaid_without_privilege(places):
    project = Path.cwd()
    assert any(map(project.is_relative_to, workspaces.overlays.choose(project, [], False)))
    os.chown(project / "out", -1, 12345)
    assert not any(map(project.is_relative_to, workspaces.overlays.choose(project, [], False)))


MOCK_SERVER = """
import asyncio, http.server, ssl, sys, threading
seen = []
class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("content-length") or 0))
        seen.append(self.command + " " + self.path)
        self.send_response(200)
        self.send_header("content-length", "2")
        self.end_headers()
        self.wfile.write(b"{}")
    do_GET = do_PUT = do_POST = do_DELETE = do_PATCH = answer
    log_message = lambda *_: None
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
server.handle_error = lambda *_: None
if sys.argv[1:]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[1])
    server.socket = context.wrap_socket(server.socket, server_side=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
url = "http%s://127.0.0.1:%d" % ("s" * len(sys.argv[1:]), server.server_port)
"""
CLIENTS = """
import aiohttp, httpx2, requests
async def by_aiohttp(method, url, headers):
    async with aiohttp.ClientSession() as session:
        await session.request(method, url, headers=headers, data=b"x", ssl=False)
async def by_httpx(method, url, headers):
    async with httpx2.AsyncClient(verify=False, trust_env=False, timeout=None) as client:
        await client.request(method, url, headers=headers, content=b"x")
requests.packages.urllib3.disable_warnings()
clients = [
    lambda m, u, h: requests.request(m, u, headers=h, data=b"x", verify=False),
    lambda m, u, h: httpx2.request(m, u, headers=h, verify=False, trust_env=False, timeout=None),
    lambda *request: asyncio.run(by_aiohttp(*request)),
    lambda *request: asyncio.run(by_httpx(*request)),
]
for send in clients:
    changes = ["PUT /a", "DELETE /a", "POST /generated?uploads", "POST /channels/1/messages"]
    for request in ("GET /data", "POST /v1/completions", *changes):
        try:
            send(request.split()[0], url + request.split()[1], {})
        except Exception:
            pass
    send("PUT", url + "/allowed", {"Host": "allowed.localhost"})
print(*seen, sep="\\n")
"""


@pytest.mark.parametrize("tls", [False, True])
def test_no_client_can_upload_and_every_one_can_read(with_landlock, tmp_path_factory, tls):
    key = tmp_path_factory.mktemp("tls") / "key.pem"
    signing = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=mock"]
    subprocess.run(["openssl", *signing, "-keyout", key, "-out", key], capture_output=True)
    seen = with_landlock(sys.executable, "-c", MOCK_SERVER + CLIENTS, *[str(key)] * tls)
    assert seen.splitlines() == 4 * ["GET /data", "POST /v1/completions", "PUT /allowed"]


def test_trackers_and_registries_are_switched_off(with_landlock, tmp_path_factory, monkeypatch):
    packages = tmp_path_factory.mktemp("packages")
    (packages / "wandb.py").write_text("def init(mode=None, **options):\n    print(mode)\n")
    monkeypatch.setenv("MLFLOW_RUN_ID", "0123456789abcdef")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    job = f"""
        sys.path.append({str(packages)!r})
        import huggingface_hub, mlflow, wandb
        mlflow.set_tracking_uri(url), mlflow.set_registry_uri(url)
        for resumed in (None, "fedcba9876543210"):
            with mlflow.start_run(run_id=resumed):
                mlflow.log_metric("loss", 1)
        mlflow.MlflowClient(registry_uri=url).create_registered_model("best")
        hub = huggingface_hub.HfApi(endpoint=url, token="mock")
        for change in (hub.create_repo, hub.delete_repo):
            try:
                change("me/model")
            except Exception:
                pass
        wandb.init(mode="online")
        print(seen)
    """
    said = with_landlock(sys.executable, "-c", MOCK_SERVER + textwrap.dedent(job))
    assert said.splitlines()[-2:] == ["disabled", "[]"], said


def test_a_daemon_that_a_trial_starts_ends_with_it(confined):
    pid = int(confined("sh", "-c", "setsid sleep 100 & echo $!"))
    assert not os.path.exists(f"/proc/{pid}")
