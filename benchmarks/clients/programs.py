"""Runs the programs of the clients' own environment, which the variable CLIENTS names."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / os.environ.get("CLIENTS", "build/clients") / "bin"
TIMEOUT_SECONDS = 900
# The server has downloaded the model before a client starts, so a client needs nothing but the server.
LOOPBACK_ONLY = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "OPENAI_API_KEY": "",
    "no_proxy": "127.0.0.1",
}
# guidellm signals its end before it queues the last request's record, and drops that record if a poll times out in
# between. At the default of 0.1 seconds, that happens on a busy machine.
PATIENT_POLLING = {"GUIDELLM__MP_POLL_INTERVAL": "3"}


def run_client(program: str, *words: str, cwd: Path, scratch: Path) -> None:
    """Shows the program's output only if it fails."""
    print(f"$ {shlex.join([program, *words])}", flush=True)
    environment = os.environ | LOOPBACK_ONLY | PATIENT_POLLING | {"HF_DATASETS_CACHE": str(scratch / "datasets")}
    done = subprocess.run(
        [str(PROGRAMS / program), *words],
        cwd=cwd,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    if done.returncode:
        sys.exit(f"{done.stdout}\n{program} ended with status {done.returncode}")
