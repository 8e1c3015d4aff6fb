"""A real PostgreSQL, in a folder of the test's own."""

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
    """Use it in a `with` block, which starts it. With `disk_mib`, it gets a disk that can fill."""

    def __init__(self, host="127.0.0.1", port=None, *, disk_mib=None):
        self.host, self.port = host, port or _free_port(host)
        self._bin = binaries()
        self._disk_mib = disk_mib
        self._numbers = itertools.count()
        self._server = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        if self._disk_mib:
            size = f"size={self._disk_mib}m"
            subprocess.run(["mount", "-t", "tmpfs", "-o", size, "tmpfs", self.folder], check=True)
        self.folder.chmod(0o777)
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        options = [f"--username={USER}", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
        options += ["--wal-segsize=1", "--no-locale", "--encoding=UTF8"]
        assert self._spawn("initdb", *options, "data").wait() == 0, self.log()
        with (self.folder / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all all scram-sha-256\n")
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        if self._disk_mib:
            subprocess.run(["umount", "--lazy", self.folder], check=True)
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

    def thaw(self):
        self._signal_all(signal.SIGCONT)

    def _signal_all(self, signum):
        self._server.send_signal(signum)
        for child in psutil.Process(self._server.pid).children():
            try:
                child.send_signal(signum)
            except psutil.NoSuchProcess:
                continue

    def url(self, database):
        return f"postgresql://{USER}:{quote(PASSWORD, safe='')}@{self.host}:{self.port}/{database}"

    def connect(self, database="postgres"):
        return psycopg.connect(self.url(database), autocommit=True)

    def new_database(self):
        """Returns its URL."""
        name = f"store{next(self._numbers)}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def run(self, program, *arguments):
        command = [self._bin / program, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _free_port(host):
    with listen(host, 0, "") as probe:
        return probe.getsockname()[1]
