"""hf_DeepseekV3_2_layers has random weights and makes its own inputs, so it needs nothing installed."""
