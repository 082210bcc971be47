"""A loaded model, and the path of one video through it: encode, denoise, decode and write."""
