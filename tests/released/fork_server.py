"""Runs on the release's code: forks a command for each line of input, and prints its process id."""

import json
import multiprocessing
import os
import select
import sys
from importlib import import_module
from pathlib import Path

PRELOAD = [
    "pulse_peers.cli.main",
    "pulse_peers.inference.app",
    "pulse_peers.serving",
    "pulse_peers.trainer.lifetime",
    "pulse_kernels.blocks",
    "pulse_swarm.node.joining",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
]


def run(arguments, log):
    os.setsid()
    os.chdir(Path(log).parent)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    import_module("tests.ports").use_own_ports()
    sys.argv = ["pulse-swarm", *arguments]
    import_module("pulse_peers.cli.main").main()


def serve():
    running = {}
    while True:
        if select.select([sys.stdin], [], [], 0.05)[0]:
            if not (line := sys.stdin.readline()):
                break
            arguments, log, status = json.loads(line)
            process = multiprocessing.get_context("fork").Process(target=run, args=(arguments, log))
            process.start()
            running[process] = Path(status)
            print(process.pid, flush=True)
        for process in [process for process in running if process.exitcode is not None]:
            running.pop(process).write_text(str(process.exitcode))
    for process in running:
        process.kill()


if __name__ == "__main__":
    for module in map(import_module, PRELOAD):
        assert not module.__name__.startswith("pulse") or ".released_cache" in module.__file__, module
    serve()
