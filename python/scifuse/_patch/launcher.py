"""`python -m scifuse run`: starts a command, waits for it, and sums up what its processes did.

Those run `startup/sitecustomize.py`, which leaves files in the folder that SCIFUSE_TALLY names: a
64-bit count in each `*.calls`, and a sentence in each `*.note`.
"""

import contextlib
import ctypes
import os
import pathlib
import resource
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from typing import NoReturn

USAGE = """usage: python -m scifuse run COMMAND [ARGUMENT ...]

Runs a command with the outer-product means of known protein models patched, in all of its Python
processes. COMMAND is a program, such as boltz or torchrun, or script.py, -m MODULE or -c CODE."""

_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
}
_PR_SET_PDEATHSIG = 1


def replace_this_process(command: list[str]) -> NoReturn:
    """Runs this file alone: a signal can be waited for only where NumPy has started no threads."""
    os.execv(sys.executable, [sys.executable, "-I", __file__, *command])


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe must not change the exit status
        os.write(2, f"scifuse: {text}\n".encode(errors="replace"))


def _resolve(command: list[str]) -> list[str]:
    """Programs are looked for beside this Python first, as its environment may not be active."""
    first = command[0]
    if first in ("-m", "-c") or (first.endswith(".py") and os.path.isfile(first)):
        return [sys.executable, *command]
    return [shutil.which(first, path=sysconfig.get_path("scripts")) or first, *command[1:]]


def _environment(tally: str) -> dict[str, str]:
    startup = str(pathlib.Path(__file__).with_name("startup"))
    path = os.pathsep.join(filter(None, (startup, os.environ.get("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": path, "SCIFUSE_TALLY": tally}


def _supervise(command: list[str], environment: dict[str, str]) -> int:
    """Returns the command's status, which is negative if a signal ended it."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, it would never arrive
    inherited = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, inherited)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # which cannot be passed on

    child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
    while child.poll() is None:
        received = signal.sigwaitinfo(awaited)
        # The terminal, which has no process id, sends its keys to the command as well.
        is_key = received.si_signo in (signal.SIGINT, signal.SIGQUIT) and received.si_code > 0
        if received.si_signo in _PASSED_ON and not is_key:
            child.send_signal(received.si_signo)
    return child.returncode


def _summarise(tally: pathlib.Path) -> None:
    counts = [int.from_bytes(file.read_bytes(), sys.byteorder) for file in tally.glob("*.calls")]
    for note in sorted({file.read_text("utf-8", "replace") for file in tally.glob("*.note")}):
        _say(note)
    if calls := sum(counts):
        processes = f"{len(counts)} process{'es' * (len(counts) > 1)}"
        _say(f"served {calls} outer-product mean call{'s' * (calls > 1)} in {processes}")
    else:
        _say("warning: served no outer-product mean calls, so the command ran no faster")


def _end_like(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the command's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)  # a container's first process survives that


def main(command: list[str]) -> NoReturn:
    if command[:1] in (["-h"], ["--help"]):
        print(USAGE)
        sys.exit(0)
    command = command[command[:1] == ["--"] :]
    if not command:
        print(USAGE, file=sys.stderr)
        sys.exit(2)
    with tempfile.TemporaryDirectory(prefix="scifuse-", ignore_cleanup_errors=True) as tally:
        try:
            status = _supervise(_resolve(command), _environment(tally))
        except OSError as error:
            _say(f"cannot run {command[0]}: {error.strerror}")
            sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
        _summarise(pathlib.Path(tally))
    _end_like(status)


if __name__ == "__main__":
    main(sys.argv[1:])
