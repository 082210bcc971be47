format_version: 1
name: NVIDIA H100 SXM
compute_capability: [9, 0]
memory_bytes: 85.5e9
memory_bandwidth: 3.35e12
rates: {fp32: 67e12, tf32: 494.5e12, bf16: 989e12, fp16: 989e12, fp8: 1979e12, int8: 1979e12}
gpus_per_node: 8
link: {bandwidth: 450e9, latency: 10e-6}
network: {bandwidth: 50e9, latency: 20e-6}
host_bandwidth: 63e9
sources:
  compute_capability: >-
    That of its architecture, sm_90.
  memory_bytes: >-
    81559 MiB, the total that the driver reports: "docs fix: nvidia quotes GB on their GPUs not GiB",
    https://github.com/modal-labs/modal-client/pull/2797.
  memory_bandwidth: >-
    The table of GPU specifications in jax-ml/scaling-book, gpus.md.
  rates: >-
    The table of dense peaks in stas00/ml-engineering, compute/accelerator/README.md.
  gpus_per_node: >-
    The NVLink table in jax-ml/scaling-book, gpus.md.
  link: >-
    NVLink 4, 450 GB/s each way: stas00/ml-engineering, network/README.md. Assumed: the latency, a round figure for
    starting a small NCCL collective.
  network: >-
    One 400 Gb/s InfiniBand adapter per GPU in a DGX H100: jax-ml/scaling-book, gpus.md. Assumed: the latency, twice
    that of NVLink, to allow for the adapters and switches.
  host_bandwidth: >-
    PCIe 5 x16: Glenn Lockwood, "H100", https://glennklockwood.com/garden/processors/h100. Its rate in one direction:
    stas00/ml-engineering, network/README.md.
