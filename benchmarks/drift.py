"""Scores PipeFusion on the demo's model, against the plain run, through a real ComfyUI and two
ranks.
"""

import tempfile
from pathlib import Path

import torch

from ..demo.pictures import pictures, psnr
from ..demo.run import variant
from ..demo.server import Server


def main() -> None:
    gpus = torch.cuda.device_count()
    flags = [] if gpus else ["--cpu", "--use-pytorch-cross-attention"]
    devices = ("cpu,cpu", "0,0", "0,1")[min(gpus, 2)]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as base,
        Server(Path(base), flags) as server,
    ):
        plain = pictures(server, server.run(variant(cache=False, devices=None)))
        for bands, warmup_steps in ((2, 2), (4, 1), (4, 2), (4, 5), (8, 2)):
            workflow = variant(cache=False, devices=devices)
            node = next(
                node
                for node in workflow.values()
                if node["class_type"] == "BlockstrideParallelConfig"
            )
            node["inputs"].update(ulysses=1, pipeline=2, bands=bands, warmup_steps=warmup_steps)
            score = psnr(pictures(server, server.run(workflow)), plain)
            print(f"{bands} bands, {warmup_steps} warm-up steps: {score:.1f} dB", flush=True)


if __name__ == "__main__":
    main()
