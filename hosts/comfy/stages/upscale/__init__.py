"""Upscale models, on several devices and in half precision."""
