from support import output, python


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
