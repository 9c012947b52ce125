"""The engine. It imports torch and knows no host."""
