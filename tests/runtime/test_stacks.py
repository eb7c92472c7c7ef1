from support import output, python

from gputwin._runtime.allocator.stacks import Stacks


def test_a_finalizer_may_look_for_the_backward_pass_while_its_thread_does():
    code = """
        import gc
        from gputwin._runtime.allocator.stacks import caller_of_backward
        def from_a_new_frame():
            return caller_of_backward()
        class Cycle:
            def __init__(self):
                self.itself = self
            def __del__(self):
                from_a_new_frame()
        for threshold in range(1, 20):
            gc.set_threshold(threshold)
            for _ in range(100):
                Cycle()
                from_a_new_frame()
        print("ended")
    """
    assert output(python(code)) == "ended"


def test_a_destructor_that_runs_as_a_generator_ends_gets_the_callers_stack():
    code = """
        import functools
        from gputwin._runtime.allocator.stacks import Stacks
        stacks, seen = Stacks(), []
        class Local:  # No Python frame lies between its destruction and the walk.
            __del__ = functools.partial(next, map(seen.append, iter(stacks.current, None)))
        def generator():
            local = Local()
            yield 1
        for _ in range(50):
            sum(generator())
        print({stack.frames()[-1][2] for stack in seen}, len(seen))
    """
    assert output(python(code)) == "{'<module>'} 50"


def test_a_destructor_that_runs_as_a_generator_is_made_leaves_its_unfinished_frame_alone():
    code = """
        import functools, gc
        from gputwin._runtime.allocator.stacks import Stacks
        stacks, seen = Stacks(), []
        class Cycle:
            __del__ = functools.partial(next, map(seen.append, iter(stacks.current, None)))
        def generator():
            yield 1
        for threshold in range(1, 20):
            gc.set_threshold(threshold)
            cycle = Cycle()
            cycle.itself = cycle
            del cycle
            made = [generator() for _ in range(30)]
        print(len(seen) > 5, "generator" in {stack.frames()[0][2] for stack in seen})
    """
    assert output(python(code)) == "True False"


def test_a_sites_number_names_its_stack_and_no_other_number_does():
    stacks = Stacks()
    first = stacks.here()
    second = stacks.here()
    assert stacks.at(second).frames()[0][1] == stacks.at(first).frames()[0][1] + 1
    assert [stacks.at(site) for site in (0, second + 1, first + (1 << 32))] == [None] * 3
