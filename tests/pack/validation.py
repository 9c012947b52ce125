"""A route that validates a prompt and does not queue it."""

import execution
from aiohttp import web
from server import PromptServer


async def validate(request):
    """Answers with the node, the kind of error, the node's type and the input, for each error."""
    _, error, _, by_node = await execution.validate_prompt("probe", await request.json(), None)
    found = [
        [key, one["type"], node["class_type"], one["extra_info"].get("input_name")]
        for key, node in by_node.items()
        for one in node["errors"]
    ]
    return web.json_response(found or ([["", error["type"], "", ""]] if error else []))


if server := getattr(PromptServer, "instance", None):
    server.routes.post("/probes/validate")(validate)
