# Wan 2.1 VACE, 1.3B: guided by a video, a mask or reference images
model_path: Wan-AI/Wan2.1-VACE-1.3B-diffusers
height: 480
width: 832
num_frames: 81
num_inference_steps: 50
guidance_scale: 5
flow_shift: 16
fps: 16
negative_prompt: >-
  blurry, out of focus, low resolution, compression blocks, washed-out or garish colour, blown highlights, a
  frozen image, flicker, captions, watermark, warped faces, malformed hands, extra limbs, cluttered background,
  reversed motion
