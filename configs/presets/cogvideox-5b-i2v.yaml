# CogVideoX image-to-video, 5B, at one fixed size
model_path: THUDM/CogVideoX-5b-I2V
height: 480
width: 720
num_frames: 49
num_inference_steps: 50
guidance_scale: 6
guidance_schedule: dynamic
scheduler: dpm
fps: 8
