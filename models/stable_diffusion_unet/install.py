"""stable_diffusion_unet has random weights and makes its own inputs, so it needs nothing installed."""
