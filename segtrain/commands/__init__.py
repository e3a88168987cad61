"""The command line, and a module with the implementation of each command."""
