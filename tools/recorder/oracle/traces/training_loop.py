"""The allocations of a transformer's training loop, in outline. All values are float32."""

from tools.recorder.oracle.traces.sizes import MIB

_VOCABULARY = 32000
_OPS_IN_A_STEP = 150


def train(program, rng, profile, length):
    width, side = rng.choice([768, 1024]), profile.side_streams
    parameters = [4 * n for n in (width, 3 * width**2, 3 * width, 4 * width**2, 4 * width**2)] * 4
    for size in 4 * _VOCABULARY * width, *parameters:
        program.alloc(size)
    gradients, optimizer_state = [], []
    while program.length < length - _OPS_IN_A_STEP:
        tokens = 8 * rng.choice(profile.sequence_lengths)
        batch = program.alloc(8 * tokens, side)
        if side and batch is not None:
            program.do("record_stream", batch, 0)
            program.do("busy", 0)
        saved = _forward(program, parameters, tokens, width)
        logits = program.alloc(4 * tokens * _VOCABULARY)
        program.free(*reversed(gradients))
        gradients = _backward(program, parameters, tokens, width, logits, saved, side)
        program.free(batch)
        optimizer_state = optimizer_state or [program.alloc(size) for size in parameters * 2]
        program.free(*[program.alloc(size) for size in parameters])
        if side:
            program.do(rng.choice(["busy", "busy", "sync"]), side)
            program.do("sync", 0)


def _forward(program, parameters, tokens, width):
    saved = []
    for size in parameters:
        temporary = program.alloc(4 * tokens * width)
        saved.append(program.alloc(tokens * (4 if size < MIB else size // width)))
        program.free(temporary)
    return saved


def _backward(program, parameters, tokens, width, logits, saved, side):
    gradients, incoming = [], program.alloc(4 * tokens * _VOCABULARY)
    program.free(logits)
    for size in reversed(parameters):
        outgoing = program.alloc(4 * tokens * width)
        gradients.append(program.alloc(size))
        if side and gradients[-1] is not None:
            program.do("record_stream", gradients[-1], side)
        program.free(incoming, saved.pop())
        incoming = outgoing
    program.free(incoming)
    return gradients
