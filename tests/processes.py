"""Real processes for tests, forked from a server that has paid for the imports once."""

import contextlib
import io
import multiprocessing
import os
import runpy
import signal
import sys
import uuid
from pathlib import Path

from torch.distributed.launcher import LaunchConfig, elastic_launch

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


def torchrun(script, *arguments, restarts=0, **environment):
    """Run a script in two processes under torchrun's agent, and give what they printed."""
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=2,
        run_id=str(uuid.uuid4()),
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=restarts,
        start_method="forkserver",
    )
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        argv = [str(ROOT / script), *map(str, arguments)]
        return "".join(elastic_launch(config, _as_main)(argv, environment).values())
    finally:  # The agent leaves its own behind.
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _as_main(argv, environment):
    sys.argv = argv
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        _run(runpy.run_path, (argv[0], None, "__main__"), environment)
    return printed.getvalue()
