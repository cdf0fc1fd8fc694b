"""Reading users' files and keeping run folders."""
