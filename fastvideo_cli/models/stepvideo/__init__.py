"""Step-Video-T2V, which diffusers lacks. Only `family` and `layout` may be imported before the weights load."""
