format_version: 1
name: NVIDIA B200
compute_capability: [10, 0]
memory_bytes: 191.5e9
memory_bandwidth: 7.67e12
rates: {fp32: 80e12, tf32: 1125e12, bf16: 2250e12, fp16: 2250e12, fp8: 4500e12, int8: 4500e12}
gpus_per_node: 8
link: {bandwidth: 900e9, latency: 10e-6}
network: {bandwidth: 50e9, latency: 20e-6}
host_bandwidth: 63e9
sources:
  compute_capability: >-
    That of its architecture, sm_100.
  memory_bytes: >-
    178.35 GiB, from a device query of the card sold as 180 GB: "update b200 peak memory bandwidth",
    https://github.com/pytorch/ao/pull/4002.
  memory_bandwidth: >-
    Computed from the bus width and memory clock that a card reports, and below the advertised 8 TB/s: "update b200 peak
    memory bandwidth", https://github.com/pytorch/ao/pull/4002.
  rates: >-
    Tensor cores: the table of dense peaks in stas00/ml-engineering, compute/accelerator/README.md. fp32, for the HGX
    card at 1000 W: Glenn Lockwood, "B200", https://glennklockwood.com/garden/processors/B200.
  gpus_per_node: >-
    mlcommons/inference_results_v6.0, closed/Nebius/systems/nebius_b200_n1.json.
  link: >-
    NVLink 5, 900 GB/s each way: stas00/ml-engineering, network/README.md. Assumed: the latency, a round figure for
    starting a small NCCL collective.
  network: >-
    Eight 400 Gb/s InfiniBand adapters for eight GPUs: mlcommons/inference_results_v6.0,
    closed/Nebius/systems/nebius_b200_n1.json. Assumed: the latency, twice that of NVLink, to allow for the adapters and
    switches.
  host_bandwidth: >-
    PCIe 5 x16: mlcommons/inference_results_v6.0, closed/Nebius/systems/nebius_b200_n1.json. Its rate in one direction:
    stas00/ml-engineering, network/README.md.
