"""The list of all families."""

from gputwin._pytorch.ops import (
    batch_norm,
    collectives,
    division,
    duplicate_writes,
    embedding,
    fft,
    foreach,
    grid_sampling,
    histograms,
    indexing,
    linalg,
    losses,
    matmul,
    normalization,
    padding,
    pointwise,
    pooling,
    quantized_matmul,
    recurrent,
    recurrent_cells,
    recurrent_spaces,
    reductions,
    routing,
    scans,
    softmax,
    sorting,
    sparse,
    tensors,
    ties,
    unique,
    upsampling,
)
from gputwin._pytorch.ops.attention import choice, cudnn, efficient, flash, multi_head
from gputwin._pytorch.ops.attention import costs as attention_costs
from gputwin._pytorch.ops.conv import backward as conv_backward
from gputwin._pytorch.ops.conv import cudnn as cudnn_conv
from gputwin._pytorch.ops.conv import native as native_conv
from gputwin._pytorch.ops.sampling import bernoulli, distributions, dropout, integers, multinomial

FAMILIES = tuple(
    module.family
    for module in (
        *(batch_norm, collectives, embedding, indexing, linalg, losses, matmul),
        *(division, duplicate_writes, histograms, scans, ties),
        *(normalization, pointwise, pooling, recurrent, reductions, routing),
        *(fft, grid_sampling, padding, upsampling),
        *(bernoulli, distributions, dropout, integers, multinomial),
        *(softmax, sorting, sparse, tensors, choice, cudnn, efficient, flash, multi_head),
        *(attention_costs, foreach, quantized_matmul, unique),
        *(conv_backward, cudnn_conv, native_conv, recurrent_cells, recurrent_spaces),
    )
)
