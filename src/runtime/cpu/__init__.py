"""Running object code in this process, on the thread pool."""
