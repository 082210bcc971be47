# Step-Video-T2V, distilled to 10 to 15 steps
model_path: stepfun-ai/stepvideo-t2v-turbo
height: 544
width: 992
num_frames: 204
num_inference_steps: 15
guidance_scale: 5
flow_shift: 17
fps: 25
