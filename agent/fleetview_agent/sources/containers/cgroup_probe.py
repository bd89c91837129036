"""The short-lived process that joins a container's cgroup and asks the kernel whether its devices may be opened.

The device cgroup applies only to its members, so it cannot be tested from outside. `access` never enters the driver,
and none of the container's programs is run.
"""

import ctypes
import errno
import json
import os
import sys


def main() -> None:
    request, libc = json.load(sys.stdin), ctypes.CDLL(None, use_errno=True)
    paths = {name: os.fsencode(f"{request['dev']}/{name}") for name in request["nodes"]}
    try:
        # All that is needed is loaded by now, so the container is charged for next to nothing.
        descriptor = os.open(request["procs"], os.O_WRONLY)
        os.write(descriptor, b"%d" % os.getpid())
        codes = {name: libc.access(path, os.R_OK | os.W_OK) and ctypes.get_errno() for name, path in paths.items()}
        other = next((code for code in codes.values() if code not in (0, errno.EPERM)), None)
        answer = {"error": os.strerror(other)} if other else {"allowed": [name for name in codes if not codes[name]]}
    except OSError as error:
        answer = {"error": f"cannot join its cgroup: {error.strerror}"}
    print(json.dumps(answer), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
