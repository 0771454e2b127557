"""Programs that need a process, and a cache folder, of their own."""

import os
import subprocess
import sys
import textwrap


def run_program(script, cache, status=0, **environment):
    """Its output. `np` and `td` are imported, unless the script imports Treadle itself."""
    script = textwrap.dedent(script)
    if "import treadle as td" not in script:
        script = "import os, sys, signal, numpy as np, treadle as td\n" + script
    inherited = {name: value for name, value in os.environ.items() if name != "POCL_CACHE_DIR"}
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=inherited | ({"XDG_CACHE_HOME": str(cache)} if cache else {}) | environment,
        capture_output=True,
        text=True,
        cwd="/",
        timeout=120,
    )
    assert done.returncode == status, done.stderr
    return done.stdout
