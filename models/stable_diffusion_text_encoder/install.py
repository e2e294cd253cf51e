"""stable_diffusion_text_encoder has random weights and makes its own inputs, so it needs nothing installed."""
