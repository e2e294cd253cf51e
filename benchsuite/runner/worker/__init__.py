"""The code that runs in a worker process, and in the server from which workers are forked."""
