"""Finds ComfyUI and installs the loader. It imports neither ComfyUI nor torch."""
