"""The requirements depend on the Python that is installed into: see `scripts/dependencies.py`."""

import json
import subprocess
import sys
from pathlib import Path

import setuptools

# pip hides that Python's packages from a build through environment variables, which -E ignores.
script = Path(__file__).parent / "scripts" / "dependencies.py"
asked = subprocess.run([sys.executable, "-E", script], capture_output=True, text=True)

if asked.returncode:
    sys.exit(asked.stderr.strip())

setuptools.setup(install_requires=json.loads(asked.stdout.splitlines()[-1]))
