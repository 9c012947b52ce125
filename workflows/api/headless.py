"""Runs a workflow in the API's format on a running ComfyUI, and prints what Blockstride's nodes
did.

python workflows/api/headless.py workflows/api/blockstride_demo.json [http://127.0.0.1:8188]
"""

import json
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    workflow, server = (
        json.loads(Path(sys.argv[1]).read_bytes()),
        [*sys.argv, "http://127.0.0.1:8188"][2],
    )
    try:
        name = json.load(urlopen(f"{server}/prompt", json.dumps({"prompt": workflow}).encode()))[
            "prompt_id"
        ]
    except OSError as error:
        sys.exit(
            error.read().decode()
            if isinstance(error, HTTPError)
            else f"No ComfyUI answers at {server}."
        )
    while not (result := json.load(urlopen(f"{server}/history/{name}")).get(name)):
        time.sleep(0.5)
    if failure := dict(result["status"]["messages"]).get("execution_error"):
        sys.exit(failure["exception_message"])
    for node, output in result["outputs"].items():
        for report in output.get("blockstride", []):
            advice = [report[key] for key in ("reason", "next_step") if report.get(key)]
            print(
                f"{workflow[node]['class_type']}: {report['summary']}.", *advice, *report["notices"]
            )
        for file in output.get("images", []):
            print(Path(file["type"], file["subfolder"], file["filename"]))
