"""A trainer whose result depends on every step of every node. Needs only Python itself.

It saves only when it is told to stop, so a later attempt can resume only from a save made during
the notice. Before attempt $LAST_ATTEMPT it is too slow to finish.
"""

import hashlib
import json
import os
import signal
import socket
import time
from pathlib import Path

STEPS = 5000
SLOW_STEP_S = 0.2


def contribution(weights, step, rank):
    return hashlib.sha256(f"{weights}/{step}/{rank}".encode()).hexdigest()


def combine(contributions):
    return hashlib.sha256("".join(sorted(contributions)).encode()).hexdigest()


def connect(rank, nodes):
    """Rank 0 has a line to each peer, and each peer one to rank 0."""
    port = int(os.environ["MASTER_PORT"])
    if rank == 0:
        server = socket.create_server(("", port)) if nodes > 1 else None
        return [server.accept()[0].makefile("rw") for _ in range(nodes - 1)]
    while True:
        try:
            return [socket.create_connection((os.environ["MASTER_ADDR"], port)).makefile("rw")]
        except ConnectionRefusedError:
            time.sleep(0.2)


def hear(peer):
    if not (line := peer.readline().strip()):
        raise ConnectionError("a peer has gone")
    return line


def exchange(mine, rank, peers):
    if rank:
        print(mine, file=peers[0], flush=True)
        return hear(peers[0])
    weights = combine([mine, *map(hear, peers)])
    for peer in peers:
        print(weights, file=peer, flush=True)
    return weights


def save(step, weights):
    time.sleep(float(os.environ.get("SAVE_S", 0)))
    folder = Path(os.environ["CHECKPOINT_DIR"], f"step-{step}")
    folder.mkdir()
    (folder / "state.json").write_text(json.dumps([step, weights]))
    (folder / "_SUCCESS").touch()
    print(f"saved step {step} on request")


def main():
    rank, nodes = int(os.environ["NODE_RANK"]), int(os.environ["NUM_NODES"])
    is_slow = int(os.environ["SPOT_ATTEMPT"]) < int(os.environ["LAST_ATTEMPT"])
    step, weights = 0, ""
    if resume_from := os.environ["RESUME_FROM"]:
        step, weights = json.loads(Path(resume_from, "state.json").read_text())
    first_step, stops = step, []
    peers = connect(rank, nodes)
    signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
    if rank == 0:
        print(f"starts at step {step}")
    while step < STEPS and not stops:
        try:
            weights = exchange(contribution(weights, step, rank), rank, peers)
        except OSError:  # a peer was told to stop first
            while not stops:
                time.sleep(0.1)
            break
        step += 1
        if (rank, step) == (0, first_step + 1):
            print(f"attempt {os.environ['SPOT_ATTEMPT']} is training")
        time.sleep(SLOW_STEP_S * is_slow)
    if rank == 0 and stops:
        save(step, weights)
    elif rank == 0:
        Path(os.environ["OUTPUT_DIR"], "weights").write_text(weights)


if __name__ == "__main__":
    main()
