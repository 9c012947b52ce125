"""The tests in a browser, which share one."""
