"""One sampling run, for any host: it numbers the model calls, places them, dispatches them and reports."""
