"""A miniature Wan that draws small scenes, and the scripts that train it."""
