# Step-Video-T2V, 30B
model_path: stepfun-ai/stepvideo-t2v
height: 544
width: 992
num_frames: 204
num_inference_steps: 50
guidance_scale: 9
flow_shift: 13
fps: 25
