"""Running only as much of a program as shows its memory: skipped values, step limits, one rank."""

from gputwin._pytorch.options import OPTIONS


def apply() -> None:
    if not (OPTIONS.dry or OPTIONS.steps):
        return
    # Other runs are spared these imports.
    from gputwin._pytorch.dry_run import crashes, downloads, one_rank, saving
    from gputwin._pytorch.dry_run.observer import Observer
    from gputwin._pytorch.dry_run.settling import Settling
    from gputwin._pytorch.dry_run.stopping import Program
    from gputwin._pytorch.errors import caveat

    program = Program()
    if OPTIONS.steps:
        program.stop_after_steps(OPTIONS.steps)
    if OPTIONS.settle_after:
        Settling(program)
    if OPTIONS.dry:
        caveat("This was a dry run, so large results were not computed and mean nothing")
        Observer(program).connect()
        saving.omit_skipped_tensors(program)
        downloads.record()
        crashes.record()
    if OPTIONS.world_size:
        one_rank.pretend_peers(OPTIONS.world_size)
