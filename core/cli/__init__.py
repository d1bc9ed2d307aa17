"""From a command line to a running job. Nothing here imports torch before the flags are parsed."""
