# FastWan 2.2, 5B: three steps from text, with dense attention
model_path: FastVideo/FastWan2.2-TI2V-5B-FullAttn-Diffusers
height: 704
width: 1280
num_frames: 121
scheduler: dmd
timesteps: [1000, 757, 522]
guidance_scale: 1
fps: 24
