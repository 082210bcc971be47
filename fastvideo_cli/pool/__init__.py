"""Start ranks, watch over them, and run jobs on them."""
