format_version: 1
name: NVIDIA L40S
compute_capability: [8, 9]
memory_bytes: 48.3e9
memory_bandwidth: 864e9
rates: {fp32: 91.6e12, tf32: 183e12, bf16: 362e12, fp16: 362e12, fp8: 733e12, int8: 733e12}
gpus_per_node: 8
link: {bandwidth: 31e9, latency: 20e-6}
network: {bandwidth: 6.25e9, latency: 20e-6}
host_bandwidth: 31e9
sources:
  compute_capability: >-
    That of its architecture, sm_89.
  memory_bytes: >-
    46068 MiB, the total that the driver reports: "docs fix: nvidia quotes GB on their GPUs not GiB",
    https://github.com/modal-labs/modal-client/pull/2797.
  memory_bandwidth: >-
    IT Creations, "NVIDIA L40S GPU Accelerator", https://www.itcreations.com/nvidia-gpu/nvidia-l40s-gpu-accelerator.
  rates: >-
    The table of dense peaks in stas00/ml-engineering, compute/accelerator/README.md. Assumed: they hold with fp32
    accumulation, since the table does not say; some other listings give half.
  gpus_per_node: >-
    Assumed: a full PCIe server; machines with four cards are common too.
  link: >-
    No NVLink, so PCIe 4 x16 at its peak: IT Creations, "NVIDIA L40S GPU Accelerator",
    https://www.itcreations.com/nvidia-gpu/nvidia-l40s-gpu-accelerator. Assumed: no lanes are shared between cards, and
    the latency is twice that of NVLink.
  network: >-
    Assumed: eight cards share two 200 Gb/s RDMA adapters, with the latency taken for InfiniBand; servers differ widely.
  host_bandwidth: >-
    PCIe 4 x16: IT Creations, "NVIDIA L40S GPU Accelerator",
    https://www.itcreations.com/nvidia-gpu/nvidia-l40s-gpu-accelerator. Its rate in one direction:
    stas00/ml-engineering, network/README.md.
