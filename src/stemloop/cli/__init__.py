"""The command line: flags and printing only. Heavy imports are lazy, to keep `--help` quick."""
