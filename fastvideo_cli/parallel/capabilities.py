"""The compute capability with which each generation of NVIDIA's GPUs begins."""

AMPERE = (8, 0)  # A100, RTX 30
ADA = (8, 9)  # L40S, RTX 40
HOPPER = (9, 0)  # H100, H200
BLACKWELL = (10, 0)  # B200
GEFORCE_BLACKWELL = (12, 0)  # RTX 50, RTX PRO
