"""What loading the pack adds to ComfyUI's start.

Run as a script, it loads the pack at a path and prints the times.
"""

import asyncio
import sys
import time


async def load(pack: str) -> tuple[float, float]:
    """The seconds for ComfyUI's own nodes, and then for the pack, as ComfyUI's `main.py` loads
    them.
    """
    import comfy.options

    comfy.options.enable_args_parsing()
    import utils.install_util  # noqa: F401  (before another package takes the name utils)

    # isort: split
    import server

    import nodes

    server.PromptServer(asyncio.get_running_loop())
    start = time.perf_counter()
    await nodes.init_builtin_extra_nodes()
    middle = time.perf_counter()
    if not await nodes.load_custom_node(pack):
        raise SystemExit("The pack did not load.")
    return middle - start, time.perf_counter() - middle


if __name__ == "__main__":
    print(*asyncio.run(load(sys.argv.pop(1))))
