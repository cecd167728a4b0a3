"""The parts of the A/B serving benchmark."""
