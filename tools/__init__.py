"""What the nox sessions are made of. None of it ships."""
