"""A real PostgreSQL, in a folder of the test's own."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import quote

import psutil
import psycopg
import pytest

from benchmarks.server import wait_for
from kvbaton.net.sockets import listen

USER, PASSWORD = "kvbaton", "s3cret/p@ss#word"


def binaries():
    """Returns the folder of Debian's programs, installed or unpacked, or of those on the PATH."""
    pattern = "usr/lib/postgresql/*/bin/initdb"
    found = [*Path(sys.prefix, "postgresql").glob(pattern), *Path("/").glob(pattern)]
    if initdb := found[0] if found else shutil.which("initdb"):
        return Path(initdb).resolve().parent
    return (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")


class Postgres:
    """Use it in a `with` block, which starts it."""

    def __init__(self, host="127.0.0.1", port=None):
        self.host, self.port = host, port or _free_port(host)
        self._bin = binaries()
        self._numbers = itertools.count()
        self._server = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        (self.folder / "password").write_text(PASSWORD)
        options = [f"--username={USER}", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
        options += ["--wal-segsize=1", "--no-locale", "--encoding=UTF8"]
        assert self._spawn("initdb", *options, "data").wait() == 0, self.log()
        with (self.folder / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all all scram-sha-256\n")
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)

    def _spawn(self, program, *arguments):
        """PostgreSQL refuses to run as root. In a user namespace it believes that it is not."""
        disguise = ["unshare", "--map-user=65534", "--map-group=65534"] if os.getuid() == 0 else []
        with (self.folder / "log").open("a") as log:
            command = [*disguise, self._bin / program, *arguments]
            return subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)

    def log(self):
        return (self.folder / "log").read_text()

    def start(self):
        settings = [f"listen_addresses={self.host}", f"port={self.port}", "shared_buffers=16MB"]
        settings += ["unix_socket_directories=", "fsync=off", "dynamic_shared_memory_type=mmap"]
        settings += ["jit=off"]  # a PostgreSQL that is only unpacked may lack LLVM
        self._server = self._spawn("postgres", "-D", "data", *(f"--{each}" for each in settings))
        wait_for(self._answers)

    def _answers(self):
        assert self._server.poll() is None, self.log()
        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True

    def crash(self):
        """It stops without a checkpoint, and recovers from its log when it is started again."""
        if self._server.poll() is None:
            self.thaw()
            self._server.send_signal(signal.SIGQUIT)
            self._server.wait()

    def freeze(self):
        self._signal_all(signal.SIGSTOP)

    def thaw(self, *, only_new_connections=False):
        """The old connections may go on hanging, as they do after a failover behind a proxy."""
        if only_new_connections:
            self._server.send_signal(signal.SIGCONT)
        else:
            self._signal_all(signal.SIGCONT)

    def _signal_all(self, signum):
        self._server.send_signal(signum)
        for child in psutil.Process(self._server.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(signum)

    def url(self, database):
        return f"postgresql://{USER}:{quote(PASSWORD, safe='')}@{self.host}:{self.port}/{database}"

    def connect(self, url=None):
        return psycopg.connect(url or self.url("postgres"), autocommit=True)

    def new_database(self, tablespace="pg_default"):
        """Returns its URL."""
        name = f"store{next(self._numbers)}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name} TABLESPACE {tablespace}")
        return self.url(name)

    @contextlib.contextmanager
    def database_on_small_disk(self, mib):
        """Yields its URL and its folder. An empty database takes about 8 MiB."""
        disk = self.folder / f"disk{next(self._numbers)}"
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={mib}m", "tmpfs", disk], check=True)
        try:
            with self.connect() as connection:
                connection.execute(f"CREATE TABLESPACE {disk.name} LOCATION '{disk}'")
                url = self.new_database(disk.name)
                yield url, disk
                connection.execute(f"DROP DATABASE {url.rpartition('/')[2]} (FORCE)")
                connection.execute(f"DROP TABLESPACE {disk.name}")
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)

    def run(self, program, *arguments):
        command = [self._bin / program, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _free_port(host):
    with listen(host, 0, "") as probe:
        return probe.getsockname()[1]
