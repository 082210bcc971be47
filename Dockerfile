# `fastvideo serve` for a machine with NVIDIA GPUs. docs/server.md says how to run it.
FROM python:3.11-slim

# Triton and --compile build small launchers at run time. Torch's wheels bring CUDA itself.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

# Choose a release that is built for your driver's CUDA version.
ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir "$TORCH"

COPY . /src
RUN pip install --no-cache-dir /src && rm -rf /src

RUN useradd --uid 1000 --create-home --home-dir /data fastvideo
USER fastvideo
# The videos, the jobs, and the caches of models and compiled code.
WORKDIR /data
VOLUME /data

EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["fastvideo", "serve", "--host", "0.0.0.0"]
