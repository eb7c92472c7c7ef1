"""Records one trace. Its capacity and settings must be in the environment already."""

import random

import torch

from tools.recorder.oracle.traces.player import Player
from tools.recorder.oracle.traces.profiles import PROFILES, TRACES
from tools.recorder.oracle.traces.program import Program
from tools.recorder.oracle.traces.random_walk import RandomWalk
from tools.recorder.oracle.traces.training_loop import train


def trace(name):
    kind, seed, conf, length = TRACES[name]
    profile, rng = PROFILES[kind], random.Random(seed)
    program = Program(Player(profile.side_streams))
    if profile.fraction is not None:
        program.do("set_fraction", profile.fraction)
    if profile.sequence_lengths:
        train(program, rng, profile, length)
    else:
        RandomWalk(program, rng, profile).run(length)
    header = {
        "format": 1,
        "torch": torch.__version__,
        "profile": kind,
        "seed": seed,
        "conf": conf,
        "capacity": profile.capacity,
        "side_streams": profile.side_streams,
    }
    if profile.descending:
        header["descending"] = True
    return header | program.player.observations()
