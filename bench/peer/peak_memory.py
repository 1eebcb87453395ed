"""Runs a command and prints the peak resident bytes of it and its children. Its own output goes to standard error."""

import contextlib
import resource
import subprocess
import sys

import psutil

RESERVE = 2 * 2**30


def resident_bytes(root):
    """Zero if a process ends while it is being read."""
    with contextlib.suppress(psutil.Error):
        return sum(process.memory_info().rss for process in [root, *root.children(recursive=True)])
    return 0


def main():
    child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)
    root = psutil.Process(child.pid)
    sampled = 0
    while child.returncode is None:
        sampled = max(sampled, resident_bytes(root))
        if psutil.virtual_memory().available < RESERVE:
            for process in [*root.children(recursive=True), root]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            sys.exit(f"Stopped at {sampled / 2**30:.1f} GiB, before the machine ran out of memory.")
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(timeout=0.25)
    if child.returncode < 0:
        sys.exit(f"Killed by signal {-child.returncode}. Signal 9 usually means that memory ran out.")
    if child.returncode > 0:
        sys.exit(child.returncode)
    # The kernel's figure catches peaks between samples, but covers only the largest process.
    largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(max(sampled, largest))


if __name__ == "__main__":
    main()
