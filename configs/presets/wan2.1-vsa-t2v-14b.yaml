# Wan 2.1 text-to-video, 14B, trained with sparse attention and not distilled
model_path: FastVideo/Wan2.1-VSA-T2V-14B-720P-Diffusers
negative_prompt: >-
  blurry, out of focus, low resolution, compression blocks, washed-out or garish colour, blown highlights, a
  frozen image, flicker, captions, watermark, warped faces, malformed hands, extra limbs, cluttered background,
  reversed motion
height: 720
width: 1280
num_frames: 81
num_inference_steps: 50
guidance_scale: 5
flow_shift: 5
vsa_sparsity: 0.9
fps: 16
