"""What a run leaves on the disk: videos, records and journals."""
