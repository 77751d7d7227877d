"""Usage: fetch_uv.py FOLDER. Installs FOLDER/bin/uv with a Python that has no pip.

Debian's python3 comes without pip and ensurepip. pip can run from its own wheel, so this takes
that wheel from the package index and lets it choose and install the right build of uv.
"""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

PIP_WHEEL = "pip-25.2-py3-none-any.whl"
PIP_SHA256 = "6d67a2b4e7f14d8b31b8b52648866fa717f45a1eb70e83002f4331d07e953717"

index = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/")
with urlopen(f"{index}/pip/", timeout=60) as page:
    link = re.search(f'href="([^"]*{re.escape(PIP_WHEEL)})[#"]', page.read().decode())
if link is None:
    sys.exit(f"The package index does not list {PIP_WHEEL}.")
with urlopen(urljoin(page.url, link[1]), timeout=60) as download:
    content = download.read()
if hashlib.sha256(content).hexdigest() != PIP_SHA256:
    sys.exit(f"The download of {PIP_WHEEL} does not have the expected hash.")

with tempfile.TemporaryDirectory() as scratch:
    wheel = Path(scratch, PIP_WHEEL)
    wheel.write_bytes(content)
    install = [sys.executable, wheel / "pip", "install", "--quiet", "--disable-pip-version-check"]
    sys.exit(subprocess.call([*install, "--upgrade", "--target", sys.argv[1], "uv"]))
