class CcError(RuntimeError):
    """A failure whose message names its cause, and is all that the user needs to see."""
