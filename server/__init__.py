"""Every way into the engine from outside: HTTP and the command line."""
