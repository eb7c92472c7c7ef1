"""A process that evaluates what it is sent, and answers. Tests start it through `Receiver`."""

import gputwin.multiprocessing as mp


def serve(pipe):
    from gputwin import cuda

    names = {"cuda": cuda, "pipe": pipe}
    while True:
        try:
            code, names["it"] = pipe.recv()
            *steps, last = code.split("; ")
            exec("\n".join(steps), names)
            answer = eval(last, names)
        except EOFError:
            return
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        names["it"] = None
        pipe.send(answer)
        del answer


class Receiver:
    def __init__(self):
        context = mp.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, code, it=None):
        self.pipe.send((code, it))
        return self.pipe.recv()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()
