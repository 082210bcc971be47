# CausVid, 1.3B: causal Wan, in three steps a chunk. See its own, non-commercial licence
model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
transformer_path: tianweiy/CausVid/autoregressive_checkpoint/model.pt
height: 480
width: 832
num_frames: 81
chunk_frames: 3
timesteps: [1000, 757, 522]
fps: 16
