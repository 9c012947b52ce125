"""With the usual threshold, a quarter of ComfyUI's start goes to the garbage collector."""

import gc

gc.set_threshold(100_000)
