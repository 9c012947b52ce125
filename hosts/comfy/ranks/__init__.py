"""Holds ComfyUI's pool of ranks, and gets models onto them."""
