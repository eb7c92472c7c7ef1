"""Running a Triton kernel on the host: its IR is translated to C, with every access checked."""
