"""Puts Blockstride's nodes into a saved workflow, and takes them out.

It needs neither ComfyUI nor torch.
"""
