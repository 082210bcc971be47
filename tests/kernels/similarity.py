"""The least cosine similarity to exact attention that each 8-bit precision must reach on random inputs."""

from tests.support import tile_oracle

COSINE = tile_oracle.COSINE | {"int8-fp8": 0.998}
