"""Python's `multiprocessing`, whose queues and pipes pass storages and events with no copy."""

from multiprocessing import *  # noqa: F403

from gputwin.multiprocessing.reductions import init_reductions as _init_reductions

_init_reductions()
