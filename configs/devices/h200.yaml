format_version: 1
name: NVIDIA H200 SXM
compute_capability: [9, 0]
memory_bytes: 150.0e9
memory_bandwidth: 4.8e12
rates: {fp32: 67e12, tf32: 494.5e12, bf16: 989e12, fp16: 989e12, fp8: 1979e12, int8: 1979e12}
gpus_per_node: 8
link: {bandwidth: 450e9, latency: 10e-6}
network: {bandwidth: 50e9, latency: 20e-6}
host_bandwidth: 63e9
sources:
  compute_capability: >-
    That of its architecture, sm_90.
  memory_bytes: >-
    Assumed: the nominal 141 GB (jax-ml/scaling-book, gpus.md) read as GiB, as on the H100, less about 1% that the
    driver keeps.
  memory_bandwidth: >-
    The table of GPU specifications in jax-ml/scaling-book, gpus.md.
  rates: >-
    The table of dense peaks in stas00/ml-engineering, compute/accelerator/README.md.
  gpus_per_node: >-
    mlcommons/inference_results_v4.1, closed/NVIDIA/systems/H200-SXM-141GBx8_TRT_MaxQ.json.
  link: >-
    NVLink 4, 450 GB/s each way: stas00/ml-engineering, network/README.md. Assumed: the latency, a round figure for
    starting a small NCCL collective.
  network: >-
    Ten 400 Gb/s InfiniBand adapters for eight GPUs, counted here as one per GPU: mlcommons/inference_results_v4.1,
    closed/NVIDIA/systems/H200-SXM-141GBx8_TRT_MaxQ.json. Assumed: the latency, twice that of NVLink, to allow for the
    adapters and switches.
  host_bandwidth: >-
    PCIe 5 x16: mlcommons/inference_results_v4.1, closed/NVIDIA/systems/H200-SXM-141GBx8_TRT_MaxQ.json. Its rate in one
    direction: stas00/ml-engineering, network/README.md.
