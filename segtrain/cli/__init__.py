"""Commands, progress and tables: the only code that prints or exits."""
