format_version: 1
name: NVIDIA A100 SXM 80 GB
compute_capability: [8, 0]
memory_bytes: 85.9e9
memory_bandwidth: 2.039e12
rates: {fp32: 19.5e12, tf32: 156e12, bf16: 312e12, fp16: 312e12, fp8: 312e12, int8: 624e12}
gpus_per_node: 8
link: {bandwidth: 300e9, latency: 10e-6}
network: {bandwidth: 25e9, latency: 20e-6}
host_bandwidth: 31e9
sources:
  compute_capability: >-
    That of its architecture, sm_80.
  memory_bytes: >-
    81920 MiB, the total that the driver reports: "docs fix: nvidia quotes GB on their GPUs not GiB",
    https://github.com/modal-labs/modal-client/pull/2797.
  memory_bandwidth: >-
    Glenn Lockwood, "A100", https://glennklockwood.com/garden/processors/A100; jax-ml/scaling-book, gpus.md rounds it to
    2.0 TB/s.
  rates: >-
    The table of dense peaks in stas00/ml-engineering, compute/accelerator/README.md. The card has no fp8, so that entry
    repeats the bf16 rate.
  gpus_per_node: >-
    The NVLink table in jax-ml/scaling-book, gpus.md.
  link: >-
    NVLink 3, 300 GB/s each way: stas00/ml-engineering, network/README.md. Assumed: the latency, a round figure for
    starting a small NCCL collective.
  network: >-
    Assumed: one 200 Gb/s InfiniBand adapter per GPU, the usual DGX A100 layout, and twice the latency of NVLink, to
    allow for the adapters and switches.
  host_bandwidth: >-
    PCIe 4 x16: Glenn Lockwood, "A100", https://glennklockwood.com/garden/processors/A100. Its rate in one direction:
    stas00/ml-engineering, network/README.md.
