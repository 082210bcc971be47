# Step-Video-T2V with sliding tiles, at the size of the published strategy and of st-attn
model_path: stepfun-ai/stepvideo-t2v
height: 768
width: 768
num_frames: 204
window: auto
dense_steps: 30%
