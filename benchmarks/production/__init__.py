"""Speed on the shapes that operators deploy."""
