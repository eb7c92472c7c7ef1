"""Upload batches on one stream while another gathers them. No PyTorch, and either driver."""

import numpy as np

from gputwin import cuda

BATCHES, SIZE = 8, 1 << 18

print(f"{cuda.get_device_name()}, on the {cuda.get_driver_name()} driver")
main, upload = cuda.current_stream(), cuda.Stream()
gathered = cuda.FloatStorage(BATCHES * SIZE)

for index in range(BATCHES):
    staging = cuda.pinned_empty(SIZE, np.float32)
    staging[:] = index
    with cuda.stream(upload):
        batch = cuda.FloatStorage.from_numpy(staging, non_blocking=True)
    main.wait_stream(upload)
    gathered[index * SIZE : (index + 1) * SIZE] = batch
    batch.record_stream(main)  # Or the next upload could take this memory while `main` reads it.

print("intact:", np.array_equal(gathered.numpy(), np.repeat(np.arange(BATCHES), SIZE)))
print("peak allocated:", cuda.max_memory_allocated() >> 20, "MiB")
