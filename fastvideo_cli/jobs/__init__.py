"""From settings to checked jobs, before any weights are loaded."""
