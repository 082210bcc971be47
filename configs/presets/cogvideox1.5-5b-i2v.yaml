# CogVideoX 1.5 image-to-video
model_path: THUDM/CogVideoX1.5-5B-I2V
height: 768
width: 1360
num_frames: 81
num_inference_steps: 50
guidance_scale: 6
guidance_schedule: dynamic
scheduler: dpm
fps: 16
