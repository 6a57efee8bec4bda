"""Real servers on this machine, which a test starts and stops."""

import contextlib
import glob
import http.server
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
import time

import pytest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def program(name):
    path = shutil.which(name, path=":".join([*glob.glob("/usr/lib/postgresql/*/bin"), os.defpath]))
    return path or shutil.which(name) or pytest.skip(f"{name} is not installed")


@contextlib.contextmanager
def serving(command, is_ready, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet, **options) as server:
        try:
            while subprocess.run(is_ready, **quiet).returncode:
                assert server.poll() is None
                time.sleep(0.05)
            yield
        finally:
            server.terminate()


@contextlib.contextmanager
def redis():
    """Gives its port and its socket's path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        port, path = str(free_port()), f"{folder}/redis.sock"
        options = ["--bind", "127.0.0.1", "--port", port, "--unixsocket", path, "--save", ""]
        with serving([program("redis-server"), *options], ["redis-cli", "-s", path, "ping"]):
            yield int(port), path


@contextlib.contextmanager
def postgresql():
    """Gives its port and its socket's folder."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        port, data = str(free_port()), f"{folder}/data"
        options = {"cwd": folder} | ({} if os.geteuid() else {"user": "nobody"})  # Not as root.
        create = [program("initdb"), "--no-sync", "-U", "me", "-A", "trust", data]
        subprocess.run(create, check=True, capture_output=True, **options)
        command = [
            program("postgres"),
            "-F",
            "-D",
            data,
            "-h",
            "127.0.0.1",
            "-p",
            port,
            "-k",
            folder,
        ]
        with serving(command, [program("pg_isready"), "-h", folder, "-p", port], **options):
            yield int(port), folder


@contextlib.contextmanager
def web_server(tls=False):
    """Gives its URL, and the list of requests that it has had."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # So that clients use one connection for several requests.

        def answer(self):
            self.rfile.read(int(self.headers.get("content-length") or 0))
            seen.append(f"{self.command} {self.path}")
            self.send_response(200)
            self.send_header("content-length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

        do_GET = do_PUT = do_POST = do_DELETE = do_PATCH = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None
        if tls:
            server.socket = self_signed().wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http{'s' * tls}://127.0.0.1:{server.server_port}", seen
        server.shutdown()


def self_signed():
    with tempfile.NamedTemporaryFile() as key:
        signing = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=mock"]
        subprocess.run(
            ["openssl", *signing, "-keyout", key.name, "-out", key.name], capture_output=True
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(key.name)
    return context
