"""Sets up the constant-rate link, whose data path is csrc/link. The command is its only API."""
