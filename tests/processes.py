"""Real processes for tests, forked from a server that has paid for the imports once."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "flowkit_examples.cnf_video.cli"])


def start(function, *arguments, **environment):
    """Run ``function(*arguments)`` in a new process."""
    process = _context.Process(target=_run, args=(function, arguments, environment), daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    process.kill()
    return process.exitcode


def _run(function, arguments, environment):
    os.environ.update(environment)
    # Pytest's own capture is a file, which a test of a full disk could not write to.
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115, PTH123
    function(*arguments)


def torchrun(*arguments):
    """Run two processes on this machine, and give what they printed."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command = [*launcher, "--standalone", "--local-addr", "127.0.0.1", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout
