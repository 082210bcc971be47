# Self-Forcing, 1.3B: causal Wan, in four steps a chunk
model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
transformer_path: gdhe17/Self-Forcing/checkpoints/self_forcing_dmd.pt
height: 480
width: 832
num_frames: 81
chunk_frames: 3
num_inference_steps: 4
flow_shift: 5
fps: 16
