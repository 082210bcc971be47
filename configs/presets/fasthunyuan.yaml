# FastHunyuan: HunyuanVideo distilled to six steps
model_path: FastVideo/FastHunyuan-Diffusers
height: 720
width: 1280
num_frames: 125
num_inference_steps: 6
guidance_scale: 1
fps: 24
embedded_cfg_scale: 6
flow_shift: 17
