# SFWan 2.1, 1.3B: FastVideo's causal Wan, in four steps a chunk
model_path: wlsaidhi/SFWan2.1-T2V-1.3B-Diffusers
height: 480
width: 832
num_frames: 81
chunk_frames: 3
num_inference_steps: 4
flow_shift: 5
fps: 16
