"""The Python interface: `VideoGenerator` and `accelerate_pipeline`."""
