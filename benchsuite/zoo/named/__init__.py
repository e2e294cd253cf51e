"""The libraries' other models, by their own names: timm:NAME, torchvision:NAME and hf:REPO."""
