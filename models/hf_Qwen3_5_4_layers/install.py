"""hf_Qwen3_5_4_layers has random weights and makes its own inputs, so it needs nothing installed."""
