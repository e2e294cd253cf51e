"""deep_autoencoder has random weights and makes its own inputs, so it needs nothing installed."""
