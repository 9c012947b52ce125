"""Works ahead on ComfyUI's queue. ComfyUI finds the results through a cache provider."""
