"""Code and state that are not the host's own, and how ranks come to have them."""
