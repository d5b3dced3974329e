"""Every way into the engine from outside: HTTP and the command line.

Of the Python here, only `server.client.Client` is public.
"""
