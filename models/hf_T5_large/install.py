"""hf_T5_large has random weights and makes its own inputs, so it needs nothing installed."""
