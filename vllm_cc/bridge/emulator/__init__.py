"""Runs a command on an ordinary GPU as if it were confidential. The hooks are in csrc/emulator/."""
