"""A real PostgreSQL with pgvector, on loopback. Import both fixtures to use `postgres_url`."""

import os
import pwd
import shutil
import signal
import stat
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest

from support.servers import ROOT, START_SECONDS, _Server, free_port

PASSWORD = "lantern-4711"


class Postgres(_Server):
    """From POSTGRES_BIN. Its user `admin` is a superuser, and needs PASSWORD."""

    def __init__(self):
        # Not pytest's folder, which only its owner may enter.
        super().__init__(tempfile.mkdtemp(prefix="callboard-postgres-"))
        self.port = free_port()
        self._server = Path(
            os.environ.get("POSTGRES_BIN")
            or subprocess.check_output([ROOT / "scripts/postgres"], text=True).strip()
        )
        self._options = {"cwd": self.directory}
        if os.geteuid() == 0:
            self._run_as(pwd.getpwnam("nobody"))

    def _run_as(self, user):
        """PostgreSQL refuses to run as root."""
        self._options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        os.chown(self.directory, user.pw_uid, user.pw_gid)
        if not all(path.stat().st_mode & stat.S_IXOTH for path in self._server.parents):
            copy = shutil.copytree(self._server.parents[1], self.directory / "copy", symlinks=True)
            self._server = copy / "bin/postgres"

    def url(self, database="postgres"):
        return f"postgresql://admin:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def start(self):
        data, password = self.directory / "data", self.directory / "password"
        password.write_text(PASSWORD)
        password.chmod(0o644)
        initdb = [self._server.with_name("initdb"), data, "--username=admin", "--no-sync"]
        initdb += [f"--pwfile={password}", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **self._options)
        command = [
            self._server,
            "-D",
            data,
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            "",
            "-F",
        ]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self._options)
        self._wait_until(self._answers)

    def _answers(self):
        try:
            return execute(self.url(), "SELECT 1")
        except psycopg.OperationalError:
            return False

    def kill(self):
        """SIGQUIT, since SIGKILL would leave its other processes behind."""
        if self.process:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait(START_SECONDS)

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.directory)


def execute(url, sql):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """A new, empty database."""
    name = f"d{uuid.uuid4().hex}"
    execute(postgres.url(), f"CREATE DATABASE {name}")
    return postgres.url(name)
