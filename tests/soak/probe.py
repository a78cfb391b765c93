"""Probes a server as a kubelet does, from a process of its own and with a new connection each time.

Until stdin closes, it prints JSON for each probe: the answer, its seconds and the server's memory.
"""

import json
import select
import sys
import time
from itertools import cycle

import tokenwire
from benchmarks.harness.processes import processes_of, resident_bytes


def main(address, process_id):
    server, connect = processes_of(int(process_id)), tokenwire.Client
    for service in cycle(["", "liveness"]):
        started = time.perf_counter()
        with connect(address, timeout=60) as client:
            serving = client.health(service)
            seconds = time.perf_counter() - started
        print(json.dumps([serving, seconds, resident_bytes(server)]), flush=True)
        if select.select([sys.stdin], [], [], 0.1)[0]:
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
