"""hf_Gemma4_5_layers has random weights and makes its own inputs, so it needs nothing installed."""
