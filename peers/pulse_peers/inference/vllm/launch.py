"""vLLM's command line, tied to the peer: vLLM must not keep a GPU after the peer dies, even by SIGKILL."""

import os
import signal
import threading
from importlib import import_module


def _end_with_input() -> None:
    while os.read(0, 1024):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)  # the peer made this process the leader of a group


if __name__ == "__main__":
    threading.Thread(target=_end_with_input, daemon=True).start()
    import_module("vllm.entrypoints.cli.main").main()
