"""CuPy kernels on gputwin's memory and streams. It needs a real GPU."""

import cupy

from gputwin import cuda

cuda.use_for_cupy()
square = cupy.ElementwiseKernel("float32 x", "float32 y", "y = x * x", "square")
side = cupy.cuda.Stream(non_blocking=True)
with side:
    squares = square(cupy.arange(1000, dtype=cupy.float32))
    assert squares[999].item() == 999**2
assert cuda.memory_allocated() == 4096 and cupy.get_default_memory_pool().used_bytes() == 0
assert {segment["stream"] for segment in cuda.memory_snapshot()} == {side.ptr}
assert cuda.from_dlpack(squares)[3] == 9

for share in cupy.asarray, cupy.from_dlpack:
    storage = cuda.FloatStorage([1, 2, 3])
    array = share(storage)
    square(array, array)
    assert array.data.ptr == storage.data_ptr() and storage.tolist() == [1, 4, 9]
print("passed")
