"""The command line, and one plain function for each command."""
