# FastWan 2.1 text-to-video, 14B: three steps, with its trained sparse attention
model_path: FastVideo/FastWan2.1-T2V-14B-Diffusers
height: 480
width: 832
num_frames: 81
scheduler: dmd
timesteps: [1000, 757, 522]
guidance_scale: 1
vsa_sparsity: 0.9
fps: 16
