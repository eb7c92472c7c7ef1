"""Snapshots made by driving an allocator, as a program on a GPU would."""

import pickle
import random

MIB = 1 << 20


def churn(session, rng, live, steps):
    streams = [[0, session.stream(device, 3).handle] for device in range(session.device_count)]
    for _ in range(steps):
        if len(live) > 30 or (live and rng.random() < 0.45):
            session.allocator.free_checked(live.pop(rng.randrange(len(live))))
            continue
        device = rng.randrange(session.device_count)
        size = rng.choice([rng.randint(1, MIB), rng.randint(MIB, 30 * MIB), 4 * MIB])
        live.append(session.allocator.allocate(device, size, rng.choice(streams[device])))
        if rng.random() < 0.1:
            session.allocator.record_stream(live[-1], device, rng.choice(streams[device]))
        if rng.random() < 0.005:
            session.allocator.empty_cache()


def record(session, unrecorded=0, steps=1500, seed=0):
    rng, live = random.Random(seed), []
    churn(session, rng, live, unrecorded)
    session.allocator.record_history(10**9, 2, True, [])
    for device in range(session.device_count):
        session.allocator.reset_peaks(device)
    churn(session, rng, live, steps)
    return session.allocator.snapshot()


def saved(folder, snapshot):
    path = folder / "snapshot.pickle"
    path.write_bytes(pickle.dumps(snapshot))
    return path
