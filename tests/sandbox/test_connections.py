"""A trial reaches its own processes, reads over HTTP, and changes no service of the user's."""

import contextlib
import socket
import subprocess
import sys
import textwrap

import psycopg2
import pytest
import redis
import services
from tune.test_tune import REFUSE, TUNE

from sandbox.test_shadow import confinement, places  # noqa: F401
from whyidle.probe.protect.hosts import Endpoint, parse_endpoint
from whyidle.sandbox.workspace import open_workspace


@pytest.fixture
def trial(places, monkeypatch):  # noqa: F811
    """Runs Python in a trial that may reach these. Gives its lines, and what was refused."""

    def run(source, *allowed, method="landlock"):
        with confinement(method, places, monkeypatch, allowed) as start:
            said = start(sys.executable, "-c", textwrap.dedent(source))
            return said.splitlines(), start.incidents()

    return run


@pytest.fixture(scope="module")
def stores():
    with services.redis() as (redis_port, redis_path), services.postgresql() as (sql_port, folder):
        queue = redis.Redis(unix_socket_path=redis_path)
        with contextlib.closing(
            psycopg2.connect(host=folder, port=sql_port, user="me", dbname="postgres")
        ) as database:
            database.autocommit = True
            yield queue, database.cursor(), (redis_port, redis_path, sql_port, folder)


CHANGES = """
    import asyncio, subprocess, psycopg2, redis, redis.asyncio
    redis_port, redis_path, sql_port, folder = {!r}
    def delete_row(host):
        with psycopg2.connect(host=host, port=sql_port, user="me", dbname="postgres") as database:
            database.cursor().execute("delete from runs where n = (select min(n) from runs)")
    by_port = dict(host="127.0.0.1", port=redis_port)
    once = dict(retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0))
    for change in (
        lambda: redis.Redis(**by_port, **once).lpop("queue"),
        lambda: redis.Redis(unix_socket_path=redis_path, **once).lpop("queue"),
        lambda: asyncio.run(redis.asyncio.Redis(**by_port, retry=None).lpop("queue")),
        lambda: subprocess.check_output(["redis-cli", "-s", redis_path, "lpop", "queue"]),
        lambda: delete_row("127.0.0.1"),
        lambda: delete_row(folder),
    ):
        try:
            change()
        except Exception:
            pass
"""


@pytest.mark.parametrize("method", ["overlay", "landlock"])
def test_no_store_changes_until_what_was_refused_is_allowed(trial, stores, method):
    queue, sql, addresses = stores
    queue.delete("queue")
    queue.rpush("queue", *"abcde")
    sql.execute("drop table if exists runs; create table runs as select generate_series(1, 3) n")

    def left():
        sql.execute("select count(*) from runs")
        return queue.llen("queue"), sql.fetchone()[0]

    redis_port, redis_path, sql_port, folder = addresses
    peers = [f"127.0.0.1:{redis_port}", redis_path, f"127.0.0.1:{sql_port}"]
    peers.append(f"{folder}/.s.PGSQL.{sql_port}")
    _, refused = trial(CHANGES.format(addresses), method=method)
    assert left() == (5, 3)
    assert refused == [f"refused a connection to {each}" for each in peers]
    allowed = [f"localhost:{redis_port}", peers[1], str(sql_port), peers[3]]
    assert trial(CHANGES.format(addresses), *allowed, method=method)[1] == []
    assert left() == (1, 1)


CLIENTS = """
    import asyncio, subprocess, urllib.request, ssl, aiohttp, httpx2, requests
    async def by_aiohttp(method, url, headers):
        async with aiohttp.ClientSession() as session:
            await session.get(url + "/first", ssl=False)
            await session.request(method, url, headers=headers, data=b"x", ssl=False)
    async def by_httpx(method, url, headers):
        async with httpx2.AsyncClient(verify=False, trust_env=False, timeout=None) as client:
            await client.request(method, url, headers=headers, content=b"x")
    def by_urllib(method, url, headers):
        request = urllib.request.Request(url, b"x", headers, method=method)
        urllib.request.urlopen(request, context=ssl._create_unverified_context())
    requests.packages.urllib3.disable_warnings()
    session = requests.Session()
    for send in (
        by_urllib,
        lambda m, u, h: session.request(m, u, headers=h, data=b"x", verify=False),
        lambda m, u, h: httpx2.request(m, u, headers=h, verify=False, trust_env=False),
        lambda *request: asyncio.run(by_aiohttp(*request)),
        lambda *request: asyncio.run(by_httpx(*request)),
    ):
        for request in ("GET /data", "POST /v1/completions", "PUT /a", "DELETE /a", "POST /score"):
            try:
                send(request.split()[0], url + request.split()[1], {})
            except Exception:
                pass
        send("PUT", url + "/allowed", {"Host": "allowed.localhost"})
    subprocess.run(["curl", "-sk", "--noproxy", "*", "-X", "DELETE", url + "/a"])
"""


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.long
def test_no_client_can_upload_and_each_of_pythons_can_read(trial, tls):
    with services.web_server(tls) as (url, seen):
        said, refused = trial(f"\n    url = {url!r}{CLIENTS}", "allowed.localhost")
    assert not said
    assert [n for n in seen if "/first" not in n] == 5 * ["GET /data", "PUT /allowed"]
    peer = url.partition("://")[2]
    assert {f"refused to send POST to {peer}", f"refused a connection to {peer}"} < set(refused)


def test_a_host_is_allowed_by_its_own_port_behind_a_proxy(trial):
    with services.web_server() as (url, seen):
        job = f"""
            import contextlib, requests
            for host in ("other.invalid", "data.invalid"):
                with contextlib.suppress(OSError):
                    requests.post(f"http://{{host}}/a", proxies={{"http": {url!r}}})
        """
        refused = trial(job, "data.invalid:80")[1]
    assert (seen, refused) == (
        ["POST http://data.invalid/a"],
        ["refused to send POST to other.invalid"],
    )


def test_a_trial_reaches_its_own_servers_of_every_kind(trial):
    said, refused = trial("""
        import http.server, os, socket, subprocess, tempfile, threading, urllib.request
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                self.send_response(204), self.end_headers()
            log_message = lambda *_: None
        server = http.server.HTTPServer(("", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://localhost:{server.server_port}"
        print(urllib.request.urlopen(url, b"").status)
        print(subprocess.call(["curl", "-s", "--noproxy", "*", "-X", "POST", url]))
        long_path = os.path.join(tempfile.mkdtemp(prefix="s" * 52), "plasma_store")  # As Ray's.
        for family, kind, name in (
            (socket.AF_UNIX, socket.SOCK_STREAM, long_path),
            (socket.AF_UNIX, socket.SOCK_STREAM, f"\\0trial-{os.getpid()}"),
            (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        ):
            own, client = socket.socket(family, kind), socket.socket(family, kind)
            own.bind(name)
            kind == socket.SOCK_STREAM and own.listen()
            client.connect(own.getsockname())
            print(client.send(b"x"))
        with socket.create_server(("127.0.0.1", 0)) as closed:
            port = closed.getsockname()[1]
        print(os.strerror(socket.socket().connect_ex(("127.0.0.1", port))))
    """)
    assert (said, refused) == (["204", "0", "1", "1", "1", "Connection refused"], [])


def test_no_datagram_leaves_and_a_trial_can_still_learn_its_address(trial):
    with socket.socket(type=socket.SOCK_DGRAM) as collector:
        collector.bind(("127.0.0.1", 0))
        said, refused = trial(f"""
            import socket
            peer, first, second = {collector.getsockname()}, *(socket.socket(type=2) for _ in "ab")
            first.connect(peer)
            print(first.getsockname()[0])
            by_parts = lambda: second.sendmsg([b"x"], [], 0, peer)
            for send in (lambda: first.send(b"x"), lambda: second.sendto(b"x", peer), by_parts):
                try:
                    send()
                except OSError:
                    print("refused")
        """)
        with pytest.raises(BlockingIOError):
            collector.recv(1, socket.MSG_DONTWAIT)
    assert said == ["127.0.0.1", *["refused"] * 3] and len(refused) == 1


def test_a_trial_signals_only_its_own_processes(trial):
    with subprocess.Popen(["sleep", "60"]) as other:
        said, refused = trial(f"""
            import subprocess
            own = subprocess.Popen(["sleep", "60"])
            subprocess.run(["sh", "-c", f"kill {{own.pid}} {other.pid} 2> /dev/null"])
            print(own.wait())
        """)
        is_alive = other.poll() is None
        other.kill()
    assert is_alive and said == ["-15"] and "signal" in refused[0]


def test_trackers_and_registries_are_switched_off(trial, tmp_path_factory, monkeypatch):
    packages = tmp_path_factory.mktemp("packages")
    (packages / "wandb.py").write_text("def init(mode=None, **options):\n    print(mode)\n")
    monkeypatch.setenv("MLFLOW_RUN_ID", "0123456789abcdef")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    with services.web_server() as (url, seen):
        said, _ = trial(f"""
            import sys
            url = {url!r}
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
        """)
    assert (said[-1], seen) == ("disabled", []), said


@pytest.mark.parametrize("flags", [[], ["--unprotected"]])
def test_one_message_gives_what_to_type_with_no_privilege(shell, flags):
    with services.web_server() as (url, seen):
        job = ["--", "sh", "-c", f"curl -s --noproxy '*' -X DELETE {url}/old || exit 7"]
        refused = shell.execute(*REFUSE, "unshare", *TUNE, *flags, *job)
        said = refused.stderr.splitlines()[-1]
        assert refused.code == 2 and not seen and "even with no fix" not in said
        typed = said.rstrip(".").rpartition(" pass ")[2].split()
        assert typed == ["--allow-host", url.partition("://")[2]]
        shell.execute(*REFUSE, "unshare", *TUNE, *flags, *typed, *job)
        assert seen == ["DELETE /old"]


@pytest.mark.parametrize("allowed", [[], [parse_endpoint("5432")]])
def test_services_are_called_unchanged_only_if_none_was_allowed(tmp_path, monkeypatch, allowed):
    monkeypatch.chdir(tmp_path)
    with open_workspace(allowed) as workspace:
        workspace.choose_method(["true"])
    assert ("none of your files or services" in workspace.description) != bool(allowed)
    assert ("--allow-host" in workspace.description) == bool(allowed)


def test_a_kernel_that_cannot_refuse_connections_runs_no_trial_by_default(shell):
    outcome = shell.execute(*REFUSE, "seccomp", *TUNE, "--", "touch", "ran")
    assert outcome.code == 2 and "services" in outcome.stderr and "--unprotected" in outcome.stderr
    outcome = shell.execute(*REFUSE, "seccomp", *TUNE, "--unprotected", "--", "touch", "ran")
    assert (shell.folder / "ran").exists(), outcome.stderr


@pytest.mark.parametrize(
    ("text", "endpoint"),
    [
        ("DB.example.com", ("db.example.com", None)),
        ("db:5432", ("db", 5432)),
        ("5432", (None, 5432)),
        ("[::1]:80", ("::1", 80)),
        ("::1", ("::1", None)),
        ("https://me@hub.example.com/models", ("hub.example.com", None)),
        ("/run/redis.sock", ("/run/redis.sock", None)),
    ],
)
def test_forms_of_allow_host(text, endpoint):
    assert parse_endpoint(text) == endpoint == parse_endpoint(str(Endpoint(*endpoint)))
