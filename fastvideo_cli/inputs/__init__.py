"""Images and videos as people have them, read as frames and sound."""
