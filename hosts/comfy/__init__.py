"""The engine inside ComfyUI."""
